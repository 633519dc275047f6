//! A second process for a test: the test binary again, running just that test in another role.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Stdio};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::PATIENCE;

const ROLE: &str = "TEST_IS_CHILD";

/// The child's line to its parent, or the reverse.
pub struct Parent(UnixStream);

impl Parent {
    /// Sends one message.
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()).unwrap();
    }

    /// Waits for one message.
    pub fn receive(&mut self) -> Vec<u8> {
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut length = [0; 4];
        self.0.read_exact(&mut length).expect("the other process has ended, or is stuck");
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Waits for a worker's address.
    pub fn receive_address(&mut self) -> ucp::Address {
        ucp::Address::from_bytes(&self.receive()).unwrap()
    }
}

/// A running child. It is killed when this is dropped.
pub struct Child {
    process: process::Child,
    /// The line to it.
    pub line: Parent,
}

impl Child {
    /// Starts a child that runs `role`. The child gets here too, runs that, and exits without
    /// dropping anything that `role` has leaked. So this must be the first thing that a test does.
    pub fn spawn(role: impl FnOnce(&mut Parent)) -> Self {
        if std::env::var_os(ROLE).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            role(&mut Parent(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
            process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
        let process = Command::new(std::env::current_exe().unwrap())
            .args([&test, "--exact", "--nocapture"])
            .env(ROLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { process, line: Parent(ours) }
    }

    /// Stops it, and waits until all of its threads have.
    pub fn stop(&self) {
        let pid = Pid::from_child(&self.process);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    /// Lets it go on.
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Kills it, and waits until it is gone.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Waits for it to finish its role.
    pub fn join(&mut self) {
        crate::progress_until(&[], || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success(), "the child failed");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
