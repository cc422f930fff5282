//! Trouble between pbackup and a server of the test's, on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// It serves until the tests end.
pub struct Proxy {
    pub port: u16,
    connections: Arc<AtomicUsize>,
    answered_bytes: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    /// This status and this body.
    Reply(u16, &'static str),
    /// The connection is closed, and the request is not carried out.
    Reset,
    /// The request is carried out, and its answer has the second text in place of the first, of that length.
    Changed(&'static str, &'static str),
    /// No answer, until the client gives up.
    Stall,
    /// The request is carried out, and this share of its answer arrives.
    Cut(f64),
}

impl Proxy {
    fn new(serve: impl Fn(usize, TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
        let (connections, answered_bytes) = Default::default();
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), connections, answered_bytes };
        let connections = Arc::clone(&proxy.connections);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (index, serve) =
                    (connections.fetch_add(1, Ordering::SeqCst), Arc::clone(&serve));
                thread::spawn(move || serve(index, client));
            }
        });
        proxy
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    /// What the server has sent through [`Proxy::switched`].
    pub fn answered_bytes(&self) -> usize {
        self.answered_bytes.load(Ordering::SeqCst)
    }

    /// For any protocol. `passes` gets the size of each stretch in either direction, and 0 for a
    /// new connection. If it says no, that connection is cut.
    pub fn switched(port: u16, passes: impl Fn(usize) -> bool + Send + Sync + 'static) -> Self {
        let answered_bytes = Arc::<AtomicUsize>::default();
        let answered = Arc::clone(&answered_bytes);
        let proxy = Self::new(move |_, client| {
            if !passes(0) {
                return Ok(());
            }
            let server = TcpStream::connect(("127.0.0.1", port))?;
            let relay = |mut from: &TcpStream, mut to: &TcpStream, count: &AtomicUsize| {
                let (mut buffer, _) = (vec![0; 1 << 18], to.set_nodelay(true));
                while let Ok(read @ 1..) = from.read(&mut buffer)
                    && passes(read)
                    && to.write_all(&buffer[..read]).is_ok()
                {
                    count.fetch_add(read, Ordering::SeqCst);
                }
                [from, to].iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
            };
            thread::scope(|scope| {
                scope.spawn(|| relay(&client, &server, &AtomicUsize::new(0)));
                relay(&server, &client, &answered);
            });
            Ok(())
        });
        Self { answered_bytes, ..proxy }
    }

    /// Cuts the connection with index `victim` when the server has sent `bytes` on it.
    pub fn cutting(port: u16, victim: usize, bytes: u64) -> Self {
        Self::relaying(port, move |index, server| {
            Box::new(server.take(if index == victim { bytes } else { u64::MAX }))
        })
    }

    /// Changes what the server sends on the first connection, once: `old` becomes `new`, of that length.
    pub fn changing(port: u16, old: &'static [u8], new: &'static [u8]) -> Self {
        struct Changing(TcpStream, Option<(&'static [u8], &'static [u8])>);
        impl Read for Changing {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let read = self.0.read(buffer)?;
                if let Some((old, new)) = self.1
                    && let Some(at) =
                        buffer[..read].windows(old.len()).position(|bytes| bytes == old)
                {
                    buffer[at..][..new.len()].copy_from_slice(new);
                    self.1 = None;
                }
                Ok(read)
            }
        }
        Self::relaying(port, move |index, server| {
            Box::new(Changing(server, (index == 0).then_some((old, new))))
        })
    }

    fn relaying(
        port: u16,
        answers: impl Fn(usize, TcpStream) -> Box<dyn Read> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |index, mut client| {
            let server = TcpStream::connect(("127.0.0.1", port))?;
            let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            let copied = io::copy(&mut answers(index, server), &mut client);
            client.shutdown(Shutdown::Both).and(copied.map(drop))
        })
    }

    /// `choose` gets the index and the head of each request.
    pub fn http(
        port: u16,
        choose: impl Fn(usize, &str) -> Option<Fault> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |index, mut client| {
            let mut reader = BufReader::new(client.try_clone()?);
            let head: Vec<_> = (&mut reader)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let length =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            reader.read_exact(&mut body)?;
            head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
            let mut reply = |status, body: &str| {
                let length = body.len();
                write!(
                    client,
                    "HTTP/1.1 {status} Trouble\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}"
                )
            };
            let fault = choose(index, &head.join("\n"));
            let share = match fault {
                Some(Fault::Status(status)) => return reply(status, ""),
                Some(Fault::Reply(status, body)) => return reply(status, body),
                Some(Fault::Reset) => return Ok(()),
                Some(Fault::Stall) => return reader.read(&mut [0]).map(drop),
                Some(Fault::Cut(share)) => share,
                None | Some(Fault::Changed(..)) => 1.0,
            };
            let (mut server, mut answer) = (TcpStream::connect(("127.0.0.1", port))?, Vec::new());
            server.write_all(
                &[head.join("\r\n").as_bytes(), b"\r\nconnection: close\r\n\r\n", &body].concat(),
            )?;
            server.read_to_end(&mut answer)?;
            if let Some(Fault::Changed(old, new)) = fault {
                answer = String::from_utf8_lossy(&answer).replace(old, new).into_bytes();
            }
            client.write_all(&answer[..(answer.len() as f64 * share) as usize])
        })
    }
}
