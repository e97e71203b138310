# Builds and installs the provider, hnsctl and hns-sim with cargo and a C compiler alone.
# `cargo xtask` and the packages build with it too. See docs/install.md.

prefix ?= /usr/local
bindir ?= $(prefix)/bin
libdir ?= $(prefix)/lib
includedir ?= $(prefix)/include
mandir ?= $(prefix)/share/man
CARGO ?= cargo
# Set for a cross build, with CC.
RUST_TARGET ?=

# Our libhns.so.1 and hnsdv.h have the names of rdma-core's, so they keep to directories of their own.
private := $(libdir)/hns-rs
headers := $(includedir)/hns-rs

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
# libibverbs looks for a plug-in that is named after its private ABI number.
private_abis := 33 34 57 59 64 65
programs := hnsctl hns-sim
pages := $(notdir $(wildcard man/*))
page_path = $(mandir)/man$(subst hns,,$(subst .,,$(suffix $(1))))/$(1)
dkms_tree := /usr/src/hns-rs-$(version)

target_dir := ../target
out := $(target_dir)/$(RUST_TARGET)
# The finished private directory, which also works where it lies.
stage := $(out)/install
# The release tarball brings its crates along.
cargo_flags := --locked --target-dir $(target_dir) $(if $(RUST_TARGET),--target $(RUST_TARGET)) \
	$(if $(wildcard ../vendor/config.toml),--offline --config ../vendor/config.toml)

# We use no symbol of libibverbs, but name it so that `dlsym` on our handle finds the verbs, as on the C libhns.
link_flags := -shared -Wl,-soname,libhns.so.1 -Wl,--version-script=../provider/libhns.map \
	-Wl,--undefined=hns_register_provider,-init=hns_register_provider \
	-Wl,--gc-sections,--as-needed,--no-undefined -Wl,-z,nodelete,-z,now,-z,relro,-z,noexecstack \
	-lgcc_s -lpthread -ldl -Wl,--push-state,--no-as-needed -l:libibverbs.so.1 -Wl,--pop-state

.PHONY: all programs provider check install install-dkms uninstall

all: programs provider

# `install -C` leaves an unchanged file alone, since a test may be running it.
programs:
	$(CARGO) build $(cargo_flags) --release -p hnsctl -p hns-sim -p hns-sim-preload
	install -CD -t $(stage)/bin $(addprefix $(out)/release/,$(programs))
	install -CD -m 644 $(out)/release/libhns_sim_preload.so $(stage)/lib/libhns-sim-preload.so

# rustc cannot give a cdylib's symbols versions, so it builds a static library for the C compiler to link.
# Each function starts a cache line, as most of `ibv_wr_*` then fit one or two. That saves a seventh of their time.
provider:
	$(CARGO) rustc $(cargo_flags) --profile provider -p hns-provider --crate-type staticlib \
		-- -C llvm-args=-align-all-functions=6
	$(CC) $(LDFLAGS) -o $(out)/provider/libhns.so.1 $(out)/provider/libhns_provider.a $(link_flags)
	install -CD -t $(stage)/lib $(out)/provider/libhns.so.1
	install -CD -m 644 -t $(stage)/include/infiniband ../provider/include/infiniband/hnsdv.h
	for name in libhns $(addprefix libhns-rdmav,$(private_abis)); do \
		test -L $(stage)/lib/$$name.so || ln -s libhns.so.1 $(stage)/lib/$$name.so || exit; \
	done

# It needs neither a device nor root.
check:
	$(stage)/bin/hns-sim -- $(stage)/bin/hnsctl self-test --provider rust

# It builds nothing, since root seldom has the user's cargo. `install` unlinks first, which running programs survive.
install:
	@test -f $(stage)/lib/libhns.so.1 || { echo 'Run make first.' >&2; exit 1; }
	install -D -t "$(DESTDIR)$(private)/bin" $(addprefix $(stage)/bin/,$(programs))
	install -D -m 644 -t "$(DESTDIR)$(private)/lib" $(stage)/lib/libhns.so.1 $(stage)/lib/libhns-sim-preload.so
	cp -P $(stage)/lib/libhns.so $(stage)/lib/libhns-rdmav*.so "$(DESTDIR)$(private)/lib"
# Its soname. Otherwise ldconfig would make this link, and no package would remove it.
	ln -sf libhns-sim-preload.so "$(DESTDIR)$(private)/lib/libhns_sim_preload.so"
	mkdir -p "$(DESTDIR)$(bindir)" "$(DESTDIR)$(libdir)/pkgconfig"
	for program in $(programs); do ln -sfr "$(DESTDIR)$(private)/bin/$$program" "$(DESTDIR)$(bindir)"; done
	install -D -m 644 -t "$(DESTDIR)$(headers)/infiniband" ../provider/include/infiniband/hnsdv.h
	sed -e 's|@libdir@|$(private)/lib|' -e 's|@includedir@|$(headers)|' -e 's|@version@|$(version)|' hns-rs.pc.in | \
		install -m 644 /dev/stdin "$(DESTDIR)$(libdir)/pkgconfig/hns-rs.pc"
	$(foreach page,$(pages),install -D -m 644 man/$(page) "$(DESTDIR)$(call page_path,$(page))" &&) true

install-dkms:
	mkdir -p "$(DESTDIR)$(dkms_tree)"
	cd .. && tar -cf - hw/src kernel-abi/src kernel/core/src \
		$(addprefix kernel/module/,Kbuild Makefile glue src) | \
		tar -xf - --no-same-owner -C "$(DESTDIR)$(dkms_tree)"
	sed 's|@version@|$(version)|' dkms.conf.in > "$(DESTDIR)$(dkms_tree)/dkms.conf"

uninstall:
	if [ -z "$(DESTDIR)" ] && [ -e "$(private)/bin/hnsctl" ]; then "$(private)/bin/hnsctl" disable --if-own; fi
	$(RM) -r "$(DESTDIR)$(private)" "$(DESTDIR)$(headers)"
	$(RM) $(foreach program,$(programs),"$(DESTDIR)$(bindir)/$(program)") "$(DESTDIR)$(libdir)/pkgconfig/hns-rs.pc" \
		$(foreach page,$(pages),"$(DESTDIR)$(call page_path,$(page))")
