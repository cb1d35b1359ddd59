//! Messages between a communicator's ranks, and the socket thread that exports handles to them.
//!
//! Each rank listens on an abstract socket that is named for the communicator and the rank.
//! Messages are read as they come, so sending never waits for the receiver's call.

use crate::cuda::{cuMemExportToShareableHandle, cudaSetDevice};
use crate::errors::{REMOTE_ERROR, SYSTEM_ERROR, fail, system};
use crate::lock;
use sendfd::{RecvWithFd, SendWithFd};
use sim_core::ffi::{Status, fetch};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// A real rank waits for a dead peer until its launcher or a watchdog ends it. This leaves them
/// time to do so.
const WAIT_FOR_THE_DEAD: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(5);

/// What a new connection is for: its first word.
const MESSAGES: u64 = 0;
const EXPORT: u64 = 1;
const STOP: u64 = 2;

/// Messages keep their order within a topic.
#[derive(Clone, Copy)]
pub enum Topic {
    SetUp,
    Connected,
    Collective,
    PointToPoint,
}

#[derive(Default)]
struct Mail {
    /// By sender and topic.
    queues: BTreeMap<(usize, u64), VecDeque<Vec<u8>>>,
    /// When each sender that has gone closed its connection.
    gone: BTreeMap<usize, Instant>,
    aborted: bool,
}

#[derive(Default)]
struct Inbox {
    mail: Mutex<Mail>,
    changed: Condvar,
}

impl Inbox {
    fn change(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut lock(&self.mail));
        self.changed.notify_all();
    }

    fn read_from(&self, sender: usize, mut stream: UnixStream) {
        let mut next = || {
            let [topic, length] = read_words(&mut stream)?;
            let mut message = vec![0; length as usize];
            stream.read_exact(&mut message).map(|()| (topic, message))
        };
        while let Ok((topic, message)) = next() {
            self.change(|mail| {
                mail.queues
                    .entry((sender, topic))
                    .or_default()
                    .push_back(message)
            });
        }
        self.change(|mail| _ = mail.gone.insert(sender, Instant::now()));
    }
}

pub fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_ne_bytes)
        .collect()
}

fn read_words(stream: &mut UnixStream) -> io::Result<[u64; 2]> {
    let mut words = [[0; 8]; 2];
    stream.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_ne_bytes))
}

fn address(id: u64, rank: usize) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpusim-nccl-{id:x}-{rank}"))
}

fn export(handle: u64, stream: &UnixStream) -> Status {
    let descriptor = fetch(|out| cuMemExportToShareableHandle(out, handle, 1, 0))?;
    // SAFETY: the driver has just given this descriptor to us alone.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    stream
        .send_with_fd(&[0], &[descriptor.as_raw_fd()])
        .map(drop)
        .map_err(system)
}

fn serve(listener: &UnixListener, inbox: &Arc<Inbox>) {
    for mut stream in listener.incoming().flatten() {
        match read_words(&mut stream) {
            Ok([MESSAGES, sender]) => {
                let inbox = Arc::clone(inbox);
                thread::spawn(move || inbox.read_from(sender as usize, stream));
            }
            // The importer learns of a failure as the connection closes.
            Ok([EXPORT, handle]) => _ = export(handle, &stream),
            Ok([STOP, _]) => return,
            _ => {}
        }
    }
}

pub struct Peers {
    pub id: u64,
    pub rank: usize,
    pub count: usize,
    inbox: Arc<Inbox>,
    outgoing: Mutex<BTreeMap<usize, UnixStream>>,
}

impl Peers {
    pub fn listen(id: u64, rank: usize, count: usize, device: i32) -> Status<Self> {
        let listener = address(id, rank)
            .and_then(|at| UnixListener::bind_addr(&at))
            .map_err(system)?;
        let inbox = Arc::<Inbox>::default();
        let theirs = Arc::clone(&inbox);
        let run = move || cudaSetDevice(device).map(|()| serve(&listener, &theirs));
        thread::Builder::new().spawn(run).map_err(system)?;
        Ok(Self {
            id,
            rank,
            count,
            inbox,
            outgoing: Mutex::default(),
        })
    }

    fn try_connect(&self, peer: usize, purpose: [u64; 2]) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect_addr(&address(self.id, peer)?)?;
        stream.write_all(&to_bytes(&purpose)).map(|()| stream)
    }

    /// Waits for the peer to come to this communicator, however long that takes.
    fn connect(&self, peer: usize, purpose: [u64; 2]) -> Status<UnixStream> {
        loop {
            match self.try_connect(peer, purpose) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    Self::may_wait(&lock(&self.inbox.mail), peer)?;
                    thread::sleep(RETRY);
                }
                outcome => return outcome.map_err(system),
            }
        }
    }

    fn may_wait(mail: &Mail, peer: usize) -> Status {
        match mail.gone.get(&peer) {
            _ if mail.aborted => Err(fail(SYSTEM_ERROR, "the communicator was aborted")),
            Some(since) if since.elapsed() > WAIT_FOR_THE_DEAD => {
                Err(fail(REMOTE_ERROR, format!("rank {peer} is gone")))
            }
            _ => Ok(()),
        }
    }

    /// Sending to a dead peer succeeds: it is the wait for its answer that shows it.
    pub fn send(&self, peer: usize, topic: Topic, message: &[u8]) -> Status {
        let mut outgoing = lock(&self.outgoing);
        let mut stream = match outgoing.remove(&peer) {
            Some(stream) => stream,
            None => self.connect(peer, [MESSAGES, self.rank as u64])?,
        };
        let header = to_bytes(&[topic as u64, message.len() as u64]);
        let _ = stream.write_all(&[&header, message].concat());
        outgoing.insert(peer, stream);
        Ok(())
    }

    pub fn receive(&self, peer: usize, topic: Topic) -> Status<Vec<u8>> {
        let mut mail = lock(&self.inbox.mail);
        loop {
            if let Some(message) = mail
                .queues
                .get_mut(&(peer, topic as u64))
                .and_then(VecDeque::pop_front)
            {
                return Ok(message);
            }
            Self::may_wait(&mail, peer)?;
            let woken = self
                .inbox
                .changed
                .wait_timeout(mail, Duration::from_secs(1));
            mail = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Gives each of `ranks` these words, and returns each one's.
    pub fn exchange(&self, ranks: &[usize], words: &[u64]) -> Status<Vec<Vec<u64>>> {
        for &peer in ranks {
            self.send(peer, Topic::SetUp, &to_bytes(words))?;
        }
        let answer = |&peer| Ok(to_words(&self.receive(peer, Topic::SetUp)?));
        ranks.iter().map(answer).collect()
    }

    /// Has a peer's socket thread export one of its handles.
    pub fn descriptor(&self, peer: usize, handle: u64) -> Status<OwnedFd> {
        let mut descriptors = [-1];
        match self
            .connect(peer, [EXPORT, handle])?
            .recv_with_fd(&mut [0], &mut descriptors)
        {
            // SAFETY: the kernel has just made this descriptor for us.
            Ok((_, 1)) => Ok(unsafe { OwnedFd::from_raw_fd(descriptors[0]) }),
            _ => Err(fail(
                REMOTE_ERROR,
                format!("rank {peer} could not export a buffer"),
            )),
        }
    }

    /// Ends every wait, on whichever thread.
    pub fn abort(&self) {
        self.inbox.change(|mail| mail.aborted = true);
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let _ = self.try_connect(self.rank, [STOP, 0]);
    }
}
