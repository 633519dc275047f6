//! A child process with one worker and one endpoint, which runs its parent's commands.

use ucp::raw::drop_in::{self, EndpointOptions};
use ucp::{Address, Config, Context, Endpoint, Listener, Result, Worker};

use crate::{Child, Parent, Role, assert_pattern, far_off, pattern, progress_until, wait};

/// The parent's handle to an agent. The agent answers each command with one line, which is the
/// error's text if the command failed.
///
/// | Command | Does | Answers |
/// |---|---|---|
/// | `listen ADDRESS`, `dial ADDRESS`, `accept` | as the API does | nothing, or the lanes |
/// | `swap SIZE` | sends a message and checks the peer's | `intact` |
/// | `flood`, `drain` | sends, or receives, until that fails | |
/// | `write SIZE`, `read SIZE` | sends, or receives, on the stream | `intact` |
/// | `post COUNT`, `complete COUNT`, `collect COUNT` | starts, completes or receives small sends | `intact` |
/// | `flush`, `close` | as the API does | `intact` |
/// | `tolerate` | makes its next endpoint like a C one without error handling | |
/// | `watch` | progresses until the endpoint fails | |
/// | `lanes` | | the present lanes |
/// | `id` | | its process id in its own namespace |
pub struct Agent {
    /// The agent's process.
    pub child: Child,
    /// The address of the agent's worker.
    pub address: Address,
}

impl Agent {
    /// The role that agents play. Call this first in a test, for the reason given at [`Role::new`].
    pub fn role() -> Role {
        Role::new(serve)
    }

    /// Starts an agent whose only settings are `settings`, as `NAME=VALUE` words. `USER=` sets its
    /// user id, and `HIDE=` covers a folder with an empty, read-only one.
    pub fn start(role: &Role, wrapper: &str, settings: &str) -> Self {
        let mut child = role.start(wrapper);
        child.line.send(settings.as_bytes());
        Self { address: child.line.receive_address(), child }
    }

    /// Sends a command without waiting for its answer.
    pub fn tell(&mut self, command: &str) {
        self.child.line.send(command.as_bytes());
    }

    /// Waits for the answer to the oldest command.
    pub fn answer(&mut self) -> String {
        self.child.line.receive_text()
    }

    /// Sends a command and waits for its answer.
    pub fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    /// Connects the agent to a worker, and returns the endpoint's lanes or the error.
    pub fn connect(&mut self, address: &Address) -> String {
        self.tell("connect");
        self.child.line.send(address.as_bytes());
        self.answer()
    }

    /// Connects two agents, checks that messages pass both ways, and returns this agent's lanes.
    #[track_caller]
    pub fn join(&mut self, other: &mut Self) -> String {
        let lanes = self.connect(&other.address);
        assert_eq!(lanes.split('/').count(), other.connect(&self.address).split('/').count());
        self.converse(other);
        lanes
    }

    /// Checks that small and large messages pass both ways.
    #[track_caller]
    pub fn converse(&mut self, other: &mut Self) {
        for command in ["swap 8", "swap 1048576"] {
            other.tell(command);
            assert_eq!([self.ask(command), other.answer()], ["intact", "intact"]);
        }
    }
}

struct State {
    worker: Worker,
    listener: Option<Listener>,
    endpoint: Option<Endpoint>,
    options: EndpointOptions,
}

fn serve(parent: &mut Parent) {
    let mut config = Config::default();
    for setting in parent.receive_text().split_whitespace() {
        match setting.split_once('=').unwrap() {
            // SAFETY: `setuid` has no preconditions.
            ("USER", user) => assert_eq!(unsafe { libc::setuid(user.parse().unwrap()) }, 0),
            ("HIDE", folder) => hide(folder),
            (name, value) => _ = config.set(name, value),
        }
    }
    let worker = Context::builder().config(config).build().unwrap().worker().unwrap();
    parent.send(worker.address().as_bytes());
    let mut state =
        State { worker, listener: None, endpoint: None, options: EndpointOptions::default() };
    loop {
        // A test may leave an agent idle for minutes. The agent is killed when the test ends.
        let command = String::from_utf8(parent.receive_within(30 * crate::PATIENCE)).unwrap();
        let answer = state.obey(&command, parent).unwrap_or_else(|error| error.to_string());
        parent.send(answer.as_bytes());
    }
}

/// The mount is this thread's own, and that of the threads which it starts.
fn hide(folder: &str) {
    let (folder, none) = (std::ffi::CString::new(folder).unwrap(), std::ptr::null());
    // SAFETY: The strings outlive the calls, and `CLONE_NEWNS` does not affect the descriptors.
    let codes = unsafe {
        [
            libc::unshare(libc::CLONE_NEWNS),
            libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()),
            libc::mount(
                c"none".as_ptr(),
                folder.as_ptr(),
                c"tmpfs".as_ptr(),
                libc::MS_RDONLY,
                none.cast(),
            ),
        ]
    };
    assert_eq!(codes, [0; 3]);
}

impl State {
    fn obey(&mut self, command: &str, parent: &mut Parent) -> Result<String> {
        let (verb, argument) = command.split_once(' ').unwrap_or((command, ""));
        let endpoint = match verb {
            "id" => return Ok(std::process::id().to_string()),
            "listen" => {
                self.listener = Some(self.worker.listen(argument.parse().unwrap())?);
                return Ok(String::new());
            }
            "tolerate" => {
                self.options.rides_out_outages = true;
                return Ok(String::new());
            }
            "close" => {
                self.endpoint.take().unwrap().close().wait()?;
                return Ok("intact".to_owned());
            }
            "connect" => drop_in::connect(&self.worker, &parent.receive_address(), self.options)?,
            "lanes" => self.endpoint.take().unwrap(),
            "dial" => self.worker.dial(argument.parse().unwrap())?,
            "accept" => {
                self.worker.accept(self.listener.as_ref().unwrap().next_blocking(far_off())?)?
            }
            _ => return self.move_data(verb, argument.parse().unwrap_or(8 << 20)),
        };
        let lanes = self.endpoint.insert(endpoint).report()?.lanes.into_iter();
        let lanes = lanes.map(|lane| format!("{}/{}", lane.transport, lane.device));
        Ok(lanes.collect::<Vec<_>>().join(" "))
    }

    fn move_data(&self, verb: &str, size: usize) -> Result<String> {
        let (worker, endpoint) = (&self.worker, self.endpoint.as_ref().unwrap());
        // An unmatched receive belongs to no peer, so it would stay pending after the peer fails.
        let receive = || -> Result<()> {
            let mut receive = worker.tag_receive(vec![0; size], 1);
            progress_until(&[worker], || receive.test() || endpoint.status().is_err());
            if !receive.test() {
                endpoint.status()?;
            }
            assert_pattern(&receive.wait()?.buffer, 1);
            Ok(())
        };
        match verb {
            "swap" => {
                let send = endpoint.tag_send(pattern(1, size), 1);
                receive()?;
                wait(send)?;
            }
            "flood" => loop {
                wait(endpoint.tag_send(pattern(1, size), 1))?;
            },
            "drain" => loop {
                receive()?;
            },
            "write" => drop(endpoint.stream_send(pattern(2, size)).wait()?),
            "read" => assert_pattern(&wait(endpoint.stream_receive_all(vec![0; size]))?.buffer, 2),
            "post" => {
                (0..size as u64).for_each(|seed| drop(endpoint.tag_send(pattern(seed, 2000), 2)))
            }
            "complete" => (0..size as u64).try_for_each(|seed| {
                endpoint.tag_send_blocking(&pattern(seed, 2000), 2, far_off())
            })?,
            "collect" => {
                for seed in 0..size as u64 {
                    assert_pattern(&worker.tag_receive(vec![0; 2000], 2).wait()?.buffer, seed);
                }
            }
            "flush" => _ = endpoint.flush().wait()?,
            "watch" => _ = wait(endpoint.peer_closed())?,
            _ => panic!("there is no command {verb}"),
        }
        Ok("intact".to_owned())
    }
}
