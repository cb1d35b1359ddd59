//! Serves one text over HTTP, on one thread and with a bounded number of descriptors.
//!
//! A new connection always gets in: the one that has waited longest makes room. So clients that
//! connect and then idle can neither hold up a scrape nor leave the exporter unable to open traces.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit};

use crate::Failure;

const MOST_CLIENTS: u64 = 256;
const MOST_REQUEST_BYTES: usize = 16 << 10;
/// The whole life of a connection, which serves one request.
const PATIENCE: Duration = Duration::from_secs(120);

struct Client {
    stream: TcpStream,
    since: Instant,
    request: Vec<u8>,
    /// What is left to send, once the request is whole.
    answer: Option<VecDeque<u8>>,
    is_scrape: bool,
}

impl Client {
    /// Goes on as far as it can without waiting. True when the whole answer is sent.
    fn advance(
        &mut self,
        metrics: &mut impl FnMut() -> Result<String, Failure>,
    ) -> io::Result<bool> {
        while self.answer.is_none() {
            let mut piece = [0; 4096];
            match self.stream.read(&mut piece)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => self.request.extend(&piece[..length]),
            }
            self.answer = self.respond(metrics).map(VecDeque::from);
        }
        let answer = self.answer.get_or_insert_default();
        let sent = self.stream.write(answer.make_contiguous())?;
        answer.drain(..sent);
        Ok(answer.is_empty())
    }

    /// The answer, unless the request is still incomplete.
    fn respond(
        &mut self,
        metrics: &mut impl FnMut() -> Result<String, Failure>,
    ) -> Option<Vec<u8>> {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&self.request);
        let path = request.path.and_then(|path| path.split('?').next());
        let (status, text) = match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) if self.request.len() < MOST_REQUEST_BYTES => {
                return None;
            }
            (Ok(httparse::Status::Partial) | Err(_), ..) => ("400 Bad Request", String::new()),
            (_, Some("GET" | "HEAD"), Some("/metrics")) => match metrics() {
                Ok(text) => ("200 OK", text),
                Err(failure) => ("500 Internal Server Error", failure.message),
            },
            (_, Some("GET" | "HEAD"), _) => {
                ("404 Not Found", "The metrics are at /metrics.\n".into())
            }
            _ => ("405 Method Not Allowed", String::new()),
        };
        self.is_scrape = status == "200 OK";
        let (kind, length) = (prometheus::TEXT_FORMAT, text.len());
        let body = if request.method == Some("HEAD") {
            ""
        } else {
            &text
        };
        let answer = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}; charset=utf-8\r\n\
             Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
        );
        Some(answer.into_bytes())
    }
}

/// Serves for ever or, with `once`, until a scrape has had its answer.
pub fn serve(
    listener: &TcpListener,
    once: bool,
    mut metrics: impl FnMut() -> Result<String, Failure>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = (descriptors / 4).clamp(1, MOST_CLIENTS) as usize;
    let mut clients = VecDeque::<Client>::new();
    loop {
        let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
        watched.extend(clients.iter().map(|client| match client.answer {
            Some(_) => PollFd::new(&client.stream, PollFlags::OUT),
            None => PollFd::new(&client.stream, PollFlags::IN),
        }));
        // After a signal nothing is ready, and the loop comes round again.
        let _ = poll(&mut watched, Timespec::try_from(PATIENCE).ok().as_ref());
        let ready = Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty()));
        let (mut is_ready, mut has_served) = (ready[1..].iter(), false);
        clients.retain_mut(|client| {
            let outcome = match is_ready.next() {
                Some(true) => client.advance(&mut metrics),
                _ => Ok(false),
            };
            has_served |= client.is_scrape && matches!(outcome, Ok(true));
            let waits = outcome.map_or_else(|it| it.kind() == ErrorKind::WouldBlock, |done| !done);
            waits && client.since.elapsed() < PATIENCE
        });
        if once && has_served {
            return Ok(());
        }
        // Few at a time, so that each can speak before others push it out.
        for _ in 0..most.div_ceil(16) {
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The client has gone, or the system is short of descriptors for now.
                Err(_) => {
                    std::thread::sleep(Duration::from_millis(10));
                    break;
                }
            };
            if clients.len() >= most {
                let idle = clients.iter().position(|client| client.answer.is_none());
                clients.remove(idle.unwrap_or(0));
            }
            clients.extend(stream.set_nonblocking(true).ok().map(|()| Client {
                stream,
                since: Instant::now(),
                request: Vec::new(),
                answer: None,
                is_scrape: false,
            }));
        }
    }
}
