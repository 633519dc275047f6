//! Making the hosts and their links, and running programs there.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Running;

pub(super) const SERVER: usize = 0;
pub(super) const CLIENT: usize = 1;

/// Each namespace lasts as long as an idle process in it, so nothing is left behind.
pub(super) struct Hosts {
    holders: Vec<Running>,
    pub perftest: PathBuf,
    pub examples: PathBuf,
}

impl Hosts {
    pub(super) fn new(tools: &Path, examples: &Path) -> Result<Self> {
        // All hosts are in one user namespace, so this needs no privilege.
        let mut unshare = Command::new("unshare");
        unshare.arg("--map-root-user");
        let first = hold(unshare, 0)?;
        let second = hold(enter(&first, "unshare"), 1)?;

        let (perftest, examples) = (tools.join("ucx-perftest"), examples.to_owned());
        let hosts = Self { holders: vec![first, second], perftest, examples };
        [SERVER, CLIENT].into_iter().try_for_each(|host| hosts.ip(host, "link set lo up"))?;
        hosts.add_link("link0")?;
        Ok(hosts)
    }

    /// Makes `count` hosts, and after them one that only has a switch for each of `rails`. Host N
    /// has the address 10.78.R.N+1 on its device `ethR`, whose cable ends at the switch's `portR-N`.
    pub(super) fn switched(tools: &Path, count: usize, rails: usize) -> Result<Self> {
        let mut hosts = Self::new(tools, tools)?;
        hosts.ip(SERVER, "link delete link0")?;
        for host in 2..=count {
            hosts.holders.push(hold(enter(&hosts.holders[0], "unshare"), host)?);
            hosts.ip(host, "link set lo up")?;
        }
        for rail in 0..rails {
            hosts.ip(count, &format!("link add switch{rail} up type bridge"))?;
            for host in 0..count {
                let (device, id) = (format!("eth{rail}"), hosts.holders[host].id());
                let port = format!("port{rail}-{host} up master switch{rail}");
                hosts.ip(
                    count,
                    &format!("link add {port} type veth peer name {device} netns {id}"),
                )?;
                hosts
                    .ip(host, &format!("address add dev {device} 10.78.{rail}.{}/24", host + 1))?;
                hosts.ip(
                    host,
                    &format!("address add dev {device} fe80::{rail}:{}/64 nodad", host + 1),
                )?;
                hosts.ip(host, &format!("link set {device} addrgenmode none"))?;
                hosts.ip(host, &format!("link set {device} up"))?;
            }
        }
        (0..=count).try_for_each(|host| hosts.await_links(host, "state [A-Z]*DOWN"))?;
        Ok(hosts)
    }

    /// Waits until no link of `host` matches `pattern`. The kernel may take a second to tell a bridge
    /// or a program of a change.
    pub(super) fn await_links(&self, host: usize, pattern: &str) -> Result<()> {
        let mut shell = enter(&self.holders[host], "sh");
        let script = "while ip -oneline link show up | grep -q \"$0\"; do sleep 0.05; done";
        shell.args(["-c", script, pattern]);
        Running::start(shell)?.expect(true, &[])
    }

    pub(super) fn add_link(&self, name: &str) -> Result<()> {
        let other = self.holders[CLIENT].id();
        self.ip(SERVER, &format!("link add {name} type veth peer name {name} netns {other}"))?;
        [SERVER, CLIENT]
            .into_iter()
            .try_for_each(|host| self.ip(host, &format!("link set {name} up")))
    }

    /// Makes two links, each a subnet of its own, on which the client can send at these rates.
    pub(super) fn add_rails(&self, rates: [&str; 2]) -> Result<()> {
        self.add_link("link1")?;
        for (rail, rate) in rates.into_iter().enumerate() {
            for host in [SERVER, CLIENT] {
                self.ip(host, &format!("address add dev link{rail} 10.77.{rail}.{}/24", host + 1))?;
            }
            let limit =
                format!("qdisc add dev link{rail} root tbf rate {rate} burst 256k limit 8m");
            self.tc(CLIENT, &limit)?;
        }
        Ok(())
    }

    pub(super) fn sent_by_client(&self, link: &str) -> Result<u64> {
        let table = std::fs::read_to_string(self.network_file(CLIENT, "dev"))?;
        let row = table.lines().find_map(|line| line.trim().strip_prefix(link)?.strip_prefix(':'));
        Ok(row.and_then(|row| row.split_whitespace().nth(8)).context("no such link")?.parse()?)
    }

    pub(super) fn network_file(&self, host: usize, name: &str) -> String {
        format!("/proc/{}/net/{name}", self.holders[host].id())
    }

    /// Gives the server the address that ends in 1, and the client the one that ends in 2.
    pub(super) fn add_addresses(&self, start: &str, end: &str) -> Result<()> {
        let add = |host| self.ip(host, &format!("address add dev link0 {start}{}{end}", host + 1));
        add(SERVER).and_then(|()| add(CLIENT))
    }

    pub(super) fn ip(&self, host: usize, arguments: &str) -> Result<()> {
        let ip = self.start(host, Path::new("ip"), arguments, &[])?;
        ip.expect(true, &[]).with_context(|| format!("ip {arguments}"))
    }

    pub(super) fn tc(&self, host: usize, arguments: &str) -> Result<()> {
        let tc = self.start(host, Path::new("tc"), arguments, &[])?;
        tc.expect(true, &[]).with_context(|| format!("tc {arguments}"))
    }

    /// Starts a server, and then a client with `arguments`.
    pub(super) fn benchmark(
        &self,
        arguments: &str,
        settings: &[(&str, &str)],
    ) -> Result<(Running, Running)> {
        let mut server = self.start(SERVER, &self.perftest, "--listen", settings)?;
        server.await_phrase("Waiting")?;
        Ok((server, self.start(CLIENT, &self.perftest, arguments, settings)?))
    }

    pub(super) fn start(
        &self,
        host: usize,
        program: &Path,
        arguments: &str,
        settings: &[(&str, &str)],
    ) -> Result<Running> {
        let mut command = enter(&self.holders[host], program);
        command.env_remove("UCX_TLS").env_remove("UCX_NET_DEVICES");
        command.args(arguments.split(' ')).envs(settings.iter().copied());
        Running::start(command)
    }
}

/// Makes a host with a name and a boot id of its own. A later one starts with the first one's mounts.
fn hold(mut unshare: Command, host: usize) -> Result<Running> {
    let script = "id=$(mktemp); cd /proc/sys/kernel/random; cat uuid >$id; hostname $0; \
      umount boot_id 2>/dev/null || true; mount --bind $id boot_id; rm $id; echo ready; exec sleep 600";
    unshare.args(["--net", "--mount", "--uts", "sh", "-ec", script, &format!("node{host}")]);
    let mut holder = Running::start(unshare)?;
    holder.await_phrase("ready").map(|()| holder)
}

fn enter(holder: &Running, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("nsenter");
    command.args([
        "--user",
        "--preserve-credentials",
        "--net",
        "--mount",
        "--uts",
        "--wd=.",
        "--target",
        &holder.id().to_string(),
    ]);
    command.arg(program.as_ref());
    command
}
