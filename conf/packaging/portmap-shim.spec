# scripts/rpm.sh builds this in a folder that has the files named here. nfpm, which builds the deb,
# cannot give an rpm a trigger.
Name: portmap-shim
Version: %{release_version}
Release: 1
License: Apache-2.0
Summary: CNI plugin for host ports whose teardown never fails
AutoReqProv: no

%description
Stands in for the portmap plugin, through whichever iptables or nftables works
on the node. Run "portmap-shim install" to put it to use.

%install
cd '%{_sourcedir}'
install -D -m 755 -t '%{buildroot}/usr/bin' portmap-shim iptables-shim portmap-shim-agent
install -D -m 644 -t '%{buildroot}/usr/lib/systemd/system' systemd/*
install -D -m 644 -t '%{buildroot}/usr/share/man/man8' man/*
install -D -m 644 -t '%{buildroot}/usr/share/portmap-shim' alerts.yaml
install -D -m 644 -t '%{buildroot}/usr/share/licenses/portmap-shim' LICENSE
install -D -m 644 completions/portmap-shim.bash '%{buildroot}/usr/share/bash-completion/completions/portmap-shim'
install -D -m 644 completions/portmap-shim.fish '%{buildroot}/usr/share/fish/vendor_completions.d/portmap-shim.fish'
install -D -m 644 completions/portmap-shim.zsh '%{buildroot}/usr/share/zsh/site-functions/_portmap-shim'

%files
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/man/man8/*
/usr/share/portmap-shim
%license /usr/share/licenses/portmap-shim
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*

%post
%include %{_sourcedir}/postinstall.sh

%preun
%include %{_sourcedir}/preremove.sh

# An upgrade of a package of plugins puts stock back under the names that install took.
%transfiletriggerin -- /opt/cni/bin /usr/lib/cni /usr/libexec/cni
set -- triggered
%include %{_sourcedir}/postinstall.sh
