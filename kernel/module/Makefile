# SPDX-License-Identifier: GPL-2.0-only
# Builds hns_roce_rs.ko against an installed kernel. See docs/module.md.

KERNEL_RELEASE ?= $(shell uname -r)
KDIR ?= /lib/modules/$(KERNEL_RELEASE)/build

# No headers package has hnae3.h, so it comes from the kernel's source unless HNAE3_DIR names its directory.
series := $(shell echo '$(KERNEL_RELEASE)' | grep -o '^[0-9]*\.[0-9]*')
KERNEL_TARBALL ?= /usr/src/linux-source-$(series).tar.xz
HNAE3_DIR ?= $(CURDIR)/hnae3/$(KERNEL_RELEASE)

.PHONY: modules clean
.DELETE_ON_ERROR:

modules: $(HNAE3_DIR)/hnae3.h
	$(MAKE) -C $(KDIR) M=$(CURDIR) HNAE3_DIR=$(abspath $(HNAE3_DIR)) modules

clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) clean
	$(RM) -r hnae3

$(CURDIR)/hnae3/%/hnae3.h:
	@test -f $(KERNEL_TARBALL) || \
		{ echo 'hnae3.h is needed: install linux-source-$(series), or set HNAE3_DIR' >&2; exit 1; }
	mkdir -p $(@D)
	tar --extract --to-stdout --occurrence --file $(KERNEL_TARBALL) \
		--wildcards '*/drivers/net/ethernet/hisilicon/hns3/hnae3.h' > $@
