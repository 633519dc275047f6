//! Simulated hosts, each a network namespace. They need root, iproute2, nftables and `nsenter`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::NamedTempFile;

/// A network namespace. It exists until this value is dropped and its processes have exited.
pub struct Host {
    pub(crate) network: File,
    /// The script that gives a process the boot id of another machine, if this is on one.
    machine: Option<NamedTempFile>,
}

impl Host {
    /// Makes a host that has only loopback. Its processes see that they are on this machine.
    pub fn new() -> Self {
        let make = || {
            // SAFETY: `NEWNET` does not affect the table of file descriptors.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let host = Self { network: std::thread::spawn(make).join().unwrap(), machine: None };
        host.run("ip link set lo up");
        host
    }

    /// Makes the host's processes believe that they are on the machine with this `number`.
    pub fn on_machine(self, number: usize) -> Self {
        let script = NamedTempFile::new().unwrap();
        let text = format!(
            "id=$(mktemp)\necho {number:032x} >$id\nchmod a+r $id\n\
         mount --bind $id /proc/sys/kernel/random/boot_id\nrm $id\nexec \"$@\"\n"
        );
        std::fs::write(&script, text).unwrap();
        Self { machine: Some(script), ..self }
    }

    /// Makes two machines, with a link `linkN` in the subnet `10.77.N.0/24` for each `N` below
    /// `links`.
    pub fn pair(links: usize) -> [Self; 2] {
        let hosts = [1, 2].map(|number| Self::new().on_machine(number));
        for link in 0..links {
            hosts[0].link(&format!("link{link}"), &hosts[1], &format!("link{link}"));
            for (number, host) in (1..).zip(&hosts) {
                host.run(&format!("ip address add 10.77.{link}.{number}/24 dev link{link}"));
            }
        }
        for (host, link) in hosts.iter().flat_map(|host| (0..links).map(move |link| (host, link))) {
            host.await_link(&format!("link{link}"));
        }
        hosts
    }

    /// Connects this host to `other` with a veth pair, whose ends are named `ours` and `theirs`.
    pub fn link(&self, ours: &str, other: &Self, theirs: &str) {
        let place = other.path();
        self.run(&format!("ip link add {ours} up type veth peer name {theirs} netns {place}"));
        other.run(&format!("ip link set {theirs} up"));
    }

    /// Waits until the link is up, which the kernel takes up to a second to report.
    pub fn await_link(&self, name: &str) {
        let is_up = || self.run(&format!("ip link show {name}")).contains("state UP");
        crate::progress_until(&[], is_up);
    }

    /// Silently drops the incoming packets that match an nftables expression.
    pub fn drop_incoming(&self, packets: &str) {
        self.run(&format!(
            "nft add table inet cut ; \
             add chain inet cut in {{ type filter hook input priority 0 ; }} ; \
             add rule inet cut in {packets} drop"
        ));
    }

    /// Removes the rules that [`Self::drop_incoming`] added.
    pub fn heal(&self) {
        self.run("nft flush ruleset");
    }

    /// Runs a command on this host, checks that it succeeds, and returns its output.
    pub fn run(&self, command: &str) -> String {
        let line = format!("{} {command}", self.container());
        let mut words = line.split_whitespace();
        let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The wrapper with which [`Role::start`](crate::Role::start) runs a child on this host.
    pub fn wrapper(&self) -> String {
        let machine =
            self.machine.iter().map(|it| format!(" unshare --mount sh -e {}", it.path().display()));
        self.container() + &machine.collect::<String>()
    }

    /// A wrapper that changes only the network namespace.
    pub fn container(&self) -> String {
        format!("nsenter --net={}", self.path())
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.network.as_raw_fd())
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}
