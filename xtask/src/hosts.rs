//! Two hosts, which are network namespaces joined by a veth pair. Here the control connection is
//! TCP, and the right address has to be found among several.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Running, build_tools};

const SERVER: usize = 0;
const CLIENT: usize = 1;

type Scenario = fn(&Hosts) -> Result<()>;

pub(crate) fn test() -> Result<()> {
    let tools = build_tools()?;
    let scenarios: [(&str, Scenario); 4] = [
        ("the shared link is found with no settings", finds_the_shared_link),
        ("IPv6 alone is enough", works_over_ipv6),
        ("loopback alone is refused with the reason", explains_no_route),
        ("a cut link fails the endpoint", notices_a_cut_link),
    ];
    for (name, scenario) in scenarios {
        scenario(&Hosts::new(&tools)?).context(name)?;
        println!("ok: {name}");
    }
    Ok(())
}

/// Each host also has a bridge with the same address as the other's.
fn finds_the_shared_link(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    for host in [SERVER, CLIENT] {
        hosts.ip(host, "link add docker0 up type bridge")?;
        hosts.ip(host, "link add stub up master docker0 type veth peer name stub-end")?;
        hosts.ip(host, "link set stub-end up")?;
        hosts.ip(host, "address add 172.17.0.1/16 dev docker0")?;
    }
    for test in ["tag_lat -n 1000", "tag_bw -s 4M -n 20", "put_lat -n 1000", "ucp_get -s 1M -n 20"]
    {
        let (server, client) = hosts.benchmark(&format!("10.77.0.1 -t {test} -V"), &[])?;
        client.expect(true, &["tcp", "link0", "Final:"])?;
        server.expect(true, &[])?;
    }
    Ok(())
}

fn works_over_ipv6(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("fd77::", "/64 nodad")?;
    let (server, client) = hosts.benchmark("fd77::1 -t ucp_am_lat -n 1000 -V", &[])?;
    client.expect(true, &["link0", "Final:"])?;
    server.expect(true, &[])
}

fn explains_no_route(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    let (server, client) = hosts.benchmark("10.77.0.1 -t tag_lat", &[("UCX_NET_DEVICES", "lo")])?;
    client.expect(false, &["tcp/lo: the peer is in another network namespace"])?;
    server.expect(false, &[])
}

fn notices_a_cut_link(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    let (server, mut client) =
        hosts.benchmark("10.77.0.1 -t tag_lat -n 0", &[("UCX_KEEPALIVE_INTERVAL", "4s")])?;
    client.await_phrase("[thread 0]")?;
    hosts.ip(SERVER, "link set link0 down")?;
    client.expect(false, &["lost the connection"])?;
    server.expect(false, &["lost the connection"])
}

/// Each namespace lasts as long as an idle process in it, so nothing is left behind.
struct Hosts {
    keepers: [Running; 2],
    perftest: PathBuf,
}

impl Hosts {
    fn new(tools: &Path) -> Result<Self> {
        let keeper = |mut unshare: Command| {
            unshare.args(["--net", "sh", "-c", "echo ready; exec sleep 600"]);
            let mut keeper = Running::start(unshare)?;
            keeper.await_phrase("ready").map(|()| keeper)
        };
        // Both are in one user namespace, so this needs no privilege.
        let mut unshare = Command::new("unshare");
        unshare.arg("--map-root-user");
        let first = keeper(unshare)?;
        let second = keeper(enter(&first, "unshare"))?;

        let link = format!("link add link0 type veth peer name link0 netns {}", second.id());
        let hosts = Self { keepers: [first, second], perftest: tools.join("ucx-perftest") };
        hosts.ip(SERVER, &link)?;
        for host in [SERVER, CLIENT] {
            hosts.ip(host, "link set lo up")?;
            hosts.ip(host, "link set link0 up")?;
        }
        Ok(hosts)
    }

    /// Gives the server the address that ends in 1, and the client the one that ends in 2.
    fn add_addresses(&self, start: &str, end: &str) -> Result<()> {
        let add = |host| self.ip(host, &format!("address add dev link0 {start}{}{end}", host + 1));
        add(SERVER).and_then(|()| add(CLIENT))
    }

    fn ip(&self, host: usize, arguments: &str) -> Result<()> {
        let mut command = enter(&self.keepers[host], "ip");
        command.args(arguments.split(' '));
        Running::start(command)?.expect(true, &[]).with_context(|| format!("ip {arguments}"))
    }

    /// Starts a server, and then a client with `arguments`.
    fn benchmark(&self, arguments: &str, settings: &[(&str, &str)]) -> Result<(Running, Running)> {
        let start = |host: usize, arguments: &str| {
            let mut command = enter(&self.keepers[host], &self.perftest);
            command.env_remove("UCX_TLS").env_remove("UCX_NET_DEVICES");
            command.args(arguments.split(' ')).envs(settings.iter().copied());
            Running::start(command)
        };
        let mut server = start(SERVER, "--listen")?;
        server.await_phrase("Waiting")?;
        Ok((server, start(CLIENT, arguments)?))
    }
}

fn enter(keeper: &Running, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("nsenter");
    command.args([
        "--user",
        "--preserve-credentials",
        "--net",
        "--target",
        &keeper.id().to_string(),
    ]);
    command.arg(program.as_ref());
    command
}
