//! Gets every byte of a file, over as many connections as that takes, and checks them.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use ureq::http::{Method, StatusCode};

use super::checksum::Checksum;
use super::client::{self, Client, Request, Response};
use super::retry::{Failure, Retries};
use super::server::Remote;
use super::{Listener, Progress, Result, settings};

/// How often the listener is asked whether to go on, while nothing happens.
const TICK: Duration = Duration::from_millis(100);

/// Succeeds only if `out` holds the whole file, with the hash that the server gave for it.
pub(super) fn download(
    client: &Client,
    remote: &Remote,
    out: &mut File,
    progress: Listener<'_>,
) -> Result<()> {
    let checksum = Checksum::in_etag(&remote.etag);
    let mut download = Download { client, remote, out, progress, done: 0, size: remote.size };
    let mut retries = Retries::default();
    let mut furthest = 0;
    // Without a hash, nothing would show that two pieces came from different versions of the file.
    let may_resume = checksum.is_some();
    while let Err(failure) = download.attempt(may_resume) {
        // A long download may break often, and is given up only when it gets no further.
        if download.done > furthest {
            furthest = download.done;
            retries = Retries::default();
        }
        download.pause(retries.wait_after(download.with_position(failure))?)?;
    }

    let Some(checksum) = checksum else {
        tracing::debug!("the ETag of {} is no hash, so only its size is checked", remote.file);
        return Ok(());
    };
    if checksum.matches(out).map_err(|error| format!("cannot read the download back: {error}"))? {
        return Ok(());
    }
    Err(format!(
        "the download does not have the hash {} that the server gave, so it is not kept",
        remote.etag
    ))
}

struct Download<'a> {
    client: &'a Client,
    remote: &'a Remote,
    out: &'a mut File,
    progress: Listener<'a>,
    /// The bytes in `out`.
    done: u64,
    size: Option<u64>,
}

impl Download<'_> {
    fn attempt(&mut self, may_resume: bool) -> Result<(), Failure> {
        let request = Request {
            method: Method::GET,
            url: self.remote.url.clone(),
            offset: if may_resume { self.done } else { 0 },
            timeout: settings::download_timeout(),
        };
        // Reading has a thread of its own, so that the listener can stop a download whose server has gone quiet.
        let client = self.client.clone();
        let (sender, arrivals) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            if let Err(failure) = receive(&client, &request, &sender) {
                let _ = sender.send(Arrival::Failure(failure));
            }
        });
        let mut has_started = false;
        loop {
            self.report().map_err(Failure::Final)?;
            let has_all = has_started && Some(self.done) == self.size;
            match arrivals.recv_timeout(TICK) {
                Ok(Arrival::Start { offset, length }) => {
                    self.start(offset, length)?;
                    has_started = true;
                }
                Ok(Arrival::Bytes(bytes)) => self.append(&bytes)?,
                Err(RecvTimeoutError::Timeout) => {}
                // However the connection ends after the last byte, there is nothing more to ask for.
                _ if has_all => return Ok(()),
                Ok(Arrival::Failure(failure)) => return Err(failure),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::passing("the server sent no more".into()));
                }
            }
        }
    }

    /// A server that ignores `Range` starts from 0 again.
    fn start(&mut self, offset: u64, length: Option<u64>) -> Result<(), Failure> {
        let unknown = "the server does not give the file's size, so a part could pass for the whole";
        self.size = Some(self.size.or(length).ok_or_else(|| Failure::Final(unknown.into()))?);
        if offset == 0 {
            self.out.set_len(0).and_then(|()| self.out.rewind()).map_err(cannot_write)?;
            self.done = 0;
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let done = self.done + bytes.len() as u64;
        if Some(done) > self.size {
            return Err(Failure::Final("the server sent more than it announced".into()));
        }
        self.out.write_all(bytes).map_err(cannot_write)?;
        self.done = done;
        Ok(())
    }

    fn pause(&mut self, wait: Duration) -> Result<()> {
        let end = Instant::now() + wait;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.report()?;
            std::thread::sleep(left.min(TICK));
        }
        Ok(())
    }

    /// Fails if the listener has had enough.
    fn report(&mut self) -> Result<()> {
        let Some(total) = self.size else { return Ok(()) };
        let goes_on = (self.progress)(Progress { file: &self.remote.file, done: self.done, total });
        if goes_on { Ok(()) } else { Err("it was stopped".into()) }
    }

    fn with_position(&self, failure: Failure) -> Failure {
        match self.size {
            Some(size) => {
                failure.within(&format!("the download broke off after {} of {size} bytes", self.done))
            }
            None => failure,
        }
    }
}

fn cannot_write(error: io::Error) -> Failure {
    Failure::Final(format!("cannot write to the cache: {error}"))
}

enum Arrival {
    /// The bytes that follow start at `offset` in the file, which is 0 or the one that was asked for.
    Start {
        offset: u64,
        length: Option<u64>,
    },
    Bytes(Vec<u8>),
    Failure(Failure),
}

/// Passes a response on as it comes, for as long as anyone listens.
fn receive(client: &Client, request: &Request, sender: &SyncSender<Arrival>) -> Result<(), Failure> {
    let response = client.send(request, |_, _| false)?;
    let offset = offset_of(&response, request.offset)?;
    let body = response.http.into_body();
    let mut arrival = Arrival::Start { offset, length: body.content_length() };
    let mut reader = body.into_reader();
    let mut buffer = vec![0; 1 << 16];
    while sender.send(arrival).is_ok() {
        match reader.read(&mut buffer).map_err(|error| client::explain(error.into(), request.timeout))? {
            0 => break,
            count => arrival = Arrival::Bytes(buffer[..count].to_vec()),
        }
    }
    Ok(())
}

fn offset_of(response: &Response, asked: u64) -> Result<u64, Failure> {
    let range = response.header("content-range").unwrap_or_default();
    match response.http.status() {
        StatusCode::OK => Ok(0),
        StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {asked}-")) => Ok(asked),
        status => {
            Err(Failure::Unusable(format!("the server did not send what was asked for (HTTP {status})")))
        }
    }
}
