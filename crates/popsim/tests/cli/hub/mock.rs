//! An HTTP server on loopback that answers as a test tells it to, and keeps the requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub method: String,
    pub path: String,
    /// How many with the same method and path came before it.
    pub repeats: usize,
    headers: Vec<String>,
}

impl Request {
    pub(super) fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let headers = lines.take_while(|line| !line.is_empty()).collect();
        Some(Self { method: words.next()?, path: words.next()?, repeats: 0, headers })
    }

    pub(super) fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.headers.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    }
}

pub(super) enum Reply {
    Http {
        status: u16,
        headers: String,
        body: Vec<u8>,
        ending: Ending,
    },
    /// Closes the connection without a word.
    Dropped,
    /// Says nothing until the client leaves.
    Silence,
}

pub(super) enum Ending {
    Whole,
    BreaksAfter(usize),
    StallsAfter(usize),
}

impl Reply {
    pub(super) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self::Http { status, headers: String::new(), body: body.into(), ending: Ending::Whole }
    }

    pub(super) fn redirect(location: &str) -> Self {
        Self::new(302, []).header("location", location)
    }

    /// A refusal that may be tried again at once, which keeps a test quick.
    pub(super) fn busy(status: u16) -> Self {
        Self::new(status, []).header("retry-after", "0")
    }

    pub(super) fn header(mut self, name: &str, value: &str) -> Self {
        if let Self::Http { headers, .. } = &mut self {
            *headers += &format!("{name}: {value}\r\n");
        }
        self
    }

    pub(super) fn ending(mut self, chosen: Ending) -> Self {
        if let Self::Http { ending, .. } = &mut self {
            *ending = chosen;
        }
        self
    }

    fn send(self, mut stream: TcpStream, has_body: bool) {
        let stalls = matches!(self, Self::Silence | Self::Http { ending: Ending::StallsAfter(_), .. });
        if let Self::Http { status, headers, body, ending } = self {
            let length = body.len();
            let sent = match ending {
                _ if !has_body => 0,
                Ending::Whole => length,
                Ending::BreaksAfter(count) | Ending::StallsAfter(count) => count,
            };
            let head = format!(
                "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
            );
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
        }
        if stalls {
            let _ = stream.read(&mut [0]);
        }
    }
}

pub(super) struct Mock {
    pub port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub(super) fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = requests.clone();
        let port = listen(move |stream| {
            let Some(mut request) = Request::read(&stream) else { return };
            let mut log = log.lock().unwrap();
            let is_same = |other: &&Request| other.method == request.method && other.path == request.path;
            request.repeats = log.iter().filter(is_same).count();
            log.push(request.clone());
            drop(log);
            answer(&request).send(stream, request.method != "HEAD");
        });
        Self { port, requests }
    }

    pub(super) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub(super) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// Serves each connection on a thread of its own, and gives the port.
pub(super) fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = Arc::new(serve);
    // `localhost` may stand for either address.
    for listener in [listener].into_iter().chain(TcpListener::bind(("::1", port))) {
        let serve = serve.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
    }
    port
}
