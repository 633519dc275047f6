//! Child processes for tests. A child runs the test program again, with only the current test
//! selected, and takes the child's role in that test.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::PATIENCE;

const ROLE: &str = "TEST_IS_CHILD";

/// The socket between a child and its parent. Both ends have this type.
pub struct Parent(UnixStream);

impl Parent {
    /// Sends one message.
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()).unwrap();
    }

    /// Waits for one message.
    pub fn receive(&mut self) -> Vec<u8> {
        self.receive_within(PATIENCE)
    }

    pub(crate) fn receive_within(&mut self, time: Duration) -> Vec<u8> {
        self.0.set_read_timeout(Some(time)).unwrap();
        let mut length = [0; 4];
        self.0.read_exact(&mut length).expect("the other process has ended, or is stuck");
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Waits for one message that is text.
    pub fn receive_text(&mut self) -> String {
        String::from_utf8(self.receive()).unwrap()
    }

    /// Returns whether a message is arriving, or the other process has ended.
    pub fn has_message(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Waits for a worker's address.
    pub fn receive_address(&mut self) -> ucp::Address {
        ucp::Address::from_bytes(&self.receive()).unwrap()
    }
}

/// A running child process, which is killed on drop.
pub struct Child {
    process: process::Child,
    /// The socket to the child.
    pub line: Parent,
}

/// The code that a test's children run. Any number of children can be started for one role.
pub struct Role {
    test: String,
}

impl Role {
    /// In the parent, this returns at once. In a child, it runs `role` and exits the process. A
    /// child also runs whatever precedes this call, so make the call first in a test.
    pub fn new(role: impl FnOnce(&mut Parent)) -> Self {
        if std::env::var_os(ROLE).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            role(&mut Parent(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
            process::exit(0);
        }
        Self { test: std::thread::current().name().expect("a test's thread has its name").into() }
    }

    /// Starts a child through the command `wrapper`, such as `unshare --net`, which may be empty.
    pub fn start(&self, wrapper: &str) -> Child {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut words: Vec<_> = wrapper.split_whitespace().map(PathBuf::from).collect();
        words.push(std::env::current_exe().unwrap());
        let process = Command::new(&words[0])
            .args(&words[1..])
            .args([&self.test, "--exact", "--nocapture", "--include-ignored"])
            .env(ROLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Child { process, line: Parent(ours) }
    }
}

/// Runs `test` in a process that finds no plugin file. Only the transports that are linked in see a
/// simulated adapter.
pub fn with_linked_transports(test: impl FnOnce()) {
    let program = std::env::current_exe().unwrap();
    let role = Role::new(|parent| {
        let folder = parent.receive_text();
        if !program.starts_with(&folder) {
            let link = |name: &Path| {
                std::fs::hard_link(program.with_file_name(name), Path::new(&folder).join(name))
            };
            let name = Path::new(program.file_name().unwrap());
            link(name).and(link(Path::new("libsimulated_cuda.so"))).unwrap();
            panic!(
                "{}",
                Command::new(Path::new(&folder).join(name)).args(std::env::args().skip(1)).exec()
            );
        }
        test();
        parent.send(b"passed");
    });
    // The program is in `target/debug/deps`, and no plugin is near a folder in `target`.
    let folder = tempfile::tempdir_in(program.ancestors().nth(3).unwrap()).unwrap();
    let mut child = role.start("");
    (0..2).for_each(|_| child.line.send(folder.path().as_os_str().as_encoded_bytes()));
    child.line.receive_within(10 * PATIENCE);
    child.join();
}

impl Child {
    /// Defines a [`Role`] and starts a single child for it.
    pub fn spawn(role: impl FnOnce(&mut Parent)) -> Self {
        Role::new(role).start("")
    }

    /// The child's process id, or its wrapper's if the wrapper forks.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Sends `SIGSTOP`, and waits until all of the child's threads have stopped.
    pub fn stop(&self) {
        let pid = Pid::from_child(&self.process);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    /// Joins the sockets of two children, so that each talks to the other in place of its parent.
    pub fn relay(&self, other: &Self) {
        for (from, to) in [(self, other), (other, self)] {
            let [mut from, mut to] = [from, to].map(|it| it.line.0.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        }
    }

    /// Sends `SIGCONT`.
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Kills the child, and waits until it is gone.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Waits for the child to exit, and checks that it succeeded.
    pub fn join(&mut self) {
        // Each wait in the child has its own time-out, and a role may have many of them.
        let deadline = Instant::now() + 10 * PATIENCE;
        while self.process.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "the child is still running");
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(self.process.wait().unwrap().success(), "the child failed");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
