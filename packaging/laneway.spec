# contrib/build-rpm builds this from the release tarball.

%global home %{_libdir}/laneway
# The libraries under that folder must not satisfy, or ask for, the system's UCX.
%global __provides_exclude_from ^%{home}/
%global __requires_exclude ^libuc[pstm]\\.so

Name:           laneway
Version:        %{laneway_version}
Release:        1%{?dist}
Summary:        Drop-in UCX libraries for MPI, SHMEM and other UCP programs
License:        BSD-3-Clause
Source0:        laneway-%{version}.tar.gz
BuildRequires:  gcc make rdma-core-devel
Recommends:     libibverbs

%description
An independent implementation of the UCP API. It installs beside UCX and serves
the programs that are started through laneway-run.

%package ucx
Summary:        Laneway in the place of the system's UCX
Requires:       %{name}%{?_isa} = %{version}-%{release}
Conflicts:      ucx
Provides:       ucx = 1.22.0, ucx%{?_isa} = 1.22.0
Provides:       libucp.so.0()(64bit), libucs.so.0()(64bit)
Provides:       libuct.so.0()(64bit), libucm.so.0()(64bit)

%description ucx
Puts Laneway's four libraries where the loader looks for UCX's.

%prep
%setup -q

%build
./configure --prefix=%{home} --sysconfdir=%{_sysconfdir} --with-verbs --without-gtest \
    CFLAGS="%{optflags} -fno-lto"
make %{?_smp_mflags}

%install
make install DESTDIR=%{buildroot}
packaging/expose-tools %{buildroot} %{home}
for layer in ucp ucs uct ucm; do
    ln -s laneway/lib/lib$layer.so.0 %{buildroot}%{_libdir}
done

%post ucx -p /sbin/ldconfig
%postun ucx -p /sbin/ldconfig

%files
%license LICENSE
%doc README.md docs
%{home}
%{_bindir}/laneway-*
%{_mandir}/man1/laneway-*
%{_datadir}/bash-completion/completions/laneway-*

%files ucx
%{_libdir}/libuc?.so.0
