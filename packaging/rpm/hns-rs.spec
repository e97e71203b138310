# `--define 'prebuilt DIR'` packs the bin and lib of the relocatable tarball, and needs no compiler.
%if %{defined prebuilt}
%global debug_package %{nil}
%global __strip /bin/true
%endif
%global private %{_libdir}/hns-rs
# Our libhns.so.1 must not satisfy a dependency on rdma-core's.
%global __provides_exclude_from ^%{private}/
%global __requires_exclude ^libhns\\.so

Name:           hns-rs
Version:        0.1.0
Release:        1%{?dist}
Summary:        RDMA stack for HiSilicon RoCE devices, in Rust
# The crates' terms are in NOTICES.
License:        (GPL-2.0-only OR Linux-OpenIB) AND MIT
Source0:        %{name}-%{version}.tar.xz
ExclusiveArch:  aarch64 x86_64

BuildRequires:  make
%if %{undefined prebuilt}
BuildRequires:  cargo >= 1.85
BuildRequires:  gcc
BuildRequires:  rdma-core-devel >= 33
BuildRequires:  rust >= 1.85
%endif

%description
A libibverbs provider, a kernel driver and a simulator for the HIP08 and HIP09
RoCE devices of Kunpeng servers.

%package provider
Summary:        libibverbs provider for HiSilicon RoCE devices, in Rust
# On openEuler 22.03 rdma-core provides this name, without an architecture.
Requires:       libibverbs >= 33

%description provider
A replacement for rdma-core's libhns, with dynamic context attachment (DCA).
It installs beside the C provider, and changes nothing until "hnsctl enable"
is run.

%package devel
Summary:        Development files for the hnsdv calls
Requires:       %{name}-provider%{?_isa} = %{version}-%{release}
Requires:       rdma-core-devel%{?_isa}

%description devel
The header, pkg-config file and manual pages for the hnsdv calls.

%package dkms
Summary:        Kernel driver for HiSilicon RoCE devices, in Rust
License:        GPL-2.0-only
BuildArch:      noarch
Requires:       dkms
Requires:       /usr/bin/bindgen
Requires:       rust >= 1.85
Requires:       rust-src >= 1.85

%description dkms
An optional replacement for hns-roce-hw-v2, with the kernel's half of DCA. It
needs Linux 6.1 or later, and that kernel's hnae3.h. The module is not loaded
until "hnsctl driver rust" is run.

%package -n hns-sim
Summary:        Simulator of HiSilicon RoCE devices
License:        Linux-OpenIB AND Apache-2.0 AND BSD-3-Clause AND MIT
Requires:       %{name}-provider%{?_isa} = %{version}-%{release}

%description -n hns-sim
Runs unmodified verbs programs against a register-level model of the device,
with no card, no kernel module and no root.

%prep
%autosetup

%build
%if %{defined prebuilt}
mkdir -p target
cp -R '%{prebuilt}' target/install
%else
%{?set_build_flags}
export CARGO_HOME="$PWD/cargo-home" CARGO_PROFILE_RELEASE_DEBUG=limited
%make_build -C packaging
%endif

%install
make -C packaging install install-dkms DESTDIR=%{buildroot} prefix=%{_prefix} libdir=%{_libdir}
# RPM strips only what is executable.
chmod +x %{buildroot}%{private}/lib/libhns.so.1 %{buildroot}%{private}/lib/libhns-sim-preload.so

%check
%if %{undefined prebuilt}
make -C packaging check
%endif

# It runs after an upgrade on either side. A trigger needs a package's own name, which varies.
%triggerin provider -- libibverbs, rdma-core
%{private}/bin/hnsctl refresh --if-own || :

%preun provider
if [ "$1" = 0 ]; then
    %{private}/bin/hnsctl disable --if-own
fi

# Not in %%post: a new release of the same version would lose its module to the old one's %%preun.
%posttrans dkms
dkms install %{name}/%{version} || :

%preun dkms
dkms remove %{name}/%{version} --all || :

%files provider
%license COPYING.md LICENSES vendor/NOTICES vendor/cargo-vendor.txt
%doc docs/*.md
%{_bindir}/hnsctl
%dir %{private}
%dir %{private}/bin
%dir %{private}/lib
%{private}/bin/hnsctl
%{private}/lib/libhns.so.1
%{private}/lib/libhns-rdmav*.so
%{_mandir}/man1/hnsctl.1*
%{_mandir}/man7/hns-rs.7*

%files devel
%doc examples/dca.c
%{_includedir}/hns-rs
%{_libdir}/pkgconfig/hns-rs.pc
%{private}/lib/libhns.so
%{_mandir}/man3/hnsdv_*.3hns*

%files dkms
%license COPYING.md LICENSES
/usr/src/%{name}-%{version}

%files -n hns-sim
%{_bindir}/hns-sim
%{private}/bin/hns-sim
%{private}/lib/libhns-sim-preload.so
%{private}/lib/libhns_sim_preload.so
%{_mandir}/man1/hns-sim.1*

%changelog
* Fri Dec 25 2026 The hns-rs authors <authors@hns-rs.invalid> - 0.1.0-1
- Initial release.
