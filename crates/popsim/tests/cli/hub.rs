//! `hf:` models, from a stand-in for the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};

use crate::{Folder, Outcome};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const RUN: &str = "run hf:owner/repo/onnx/model.onnx --tiles 1";
const SNAPSHOT: &str =
    "cache/hub/models--owner--repo/snapshots/0123456789abcdef0123456789abcdef01234567/onnx";

/// A length-delimited protobuf field.
fn field(number: u8, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let contents = contents.as_ref();
    [&[number << 3 | 2, u8::try_from(contents.len()).ok().filter(|len| *len < 128).unwrap()], contents]
        .concat()
}

/// A model whose output is the four bytes in the file at `location`.
fn model(location: &str) -> Vec<u8> {
    let external = field(13, [field(1, "location"), field(2, location)].concat());
    let tensor = [vec![8, 4, 16, 2, 112, 1], field(8, "w"), external].concat();
    let node = [field(1, "w"), field(2, "y"), field(4, "Identity")].concat();
    let graph = [field(1, node), field(5, tensor), field(12, field(1, "y"))].concat();
    [vec![8, 8], field(7, graph), field(8, [16, 13])].concat()
}

enum Behaviour {
    Good,
    /// Closes the connection halfway through the data file.
    Breaks,
    /// Sends half of the data file, says so, and goes quiet.
    Stalls(mpsc::Sender<TcpStream>),
    Down,
}

struct Hub {
    address: String,
    behaviour: Arc<Mutex<Behaviour>>,
    /// The first line of each request, and whether it had the token.
    requests: Arc<Mutex<Vec<(String, bool)>>>,
}

impl Hub {
    /// As the real one does, it sends large files from storage, by a redirect.
    fn new(location: &'static str, behaviour: Behaviour) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { address, behaviour: Arc::new(Mutex::new(behaviour)), requests: Arc::default() };
        let (address, behaviour, requests) =
            (hub.address.clone(), hub.behaviour.clone(), hub.requests.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let (lines, behaviour): (Vec<_>, _) = (lines.collect(), behaviour.lock().unwrap());
                requests
                    .lock()
                    .unwrap()
                    .push((lines[0].clone(), lines.iter().any(|line| line.ends_with("Bearer secret"))));
                let path = lines[0].split(' ').nth(1).unwrap();
                let (status, headers, body) = match path.replace(COMMIT, "main").as_str() {
                    _ if matches!(*behaviour, Behaviour::Down) => (503, String::new(), Vec::new()),
                    "/owner/repo/resolve/main/onnx/model.onnx" => {
                        (200, "etag: W/\"aaa\"\r\n".into(), model(location))
                    }
                    "/owner/repo/resolve/main/onnx/my%20data.bin" => (
                        302,
                        format!(
                            "x-linked-etag: \"bbb\"\r\nx-linked-size: 4\r\nlocation: {address}/storage\r\n"
                        ),
                        Vec::new(),
                    ),
                    "/storage" => (200, String::new(), vec![5, 6, 7, 8]),
                    _ => (404, String::new(), Vec::new()),
                };
                let sent = match *behaviour {
                    _ if lines[0].starts_with("HEAD") => 0,
                    Behaviour::Breaks | Behaviour::Stalls(_) if path == "/storage" => 2,
                    _ => body.len(),
                };
                let length = body.len();
                let head = format!(
                    "HTTP/1.1 {status} X\r\nconnection: close\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {length}\r\n{headers}\r\n"
                );
                let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
                if let (Behaviour::Stalls(stalled), "/storage") = (&*behaviour, path) {
                    stalled.send(stream).unwrap();
                }
            }
        });
        hub
    }

    fn command(&self, folder: &Folder, line: &str) -> Command {
        let mut command = folder.command(line);
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", folder.0.path().join("cache"));
        command
    }

    fn run(&self, folder: &Folder) -> Outcome {
        Outcome::of(&mut self.command(folder, RUN))
    }

    fn becomes(&self, behaviour: Behaviour) {
        *self.behaviour.lock().unwrap() = behaviour;
        self.requests.lock().unwrap().clear();
    }
}

#[track_caller]
fn assert_ran(outcome: Outcome) {
    assert!(outcome.out.contains("u8[4] = [5, 6, 7, 8]"), "{}", outcome.err);
}

#[test]
fn a_model_and_its_data_go_into_the_standard_cache_once() {
    let (folder, hub) = (Folder::new(), Hub::new("./my data.bin", Behaviour::Good));
    assert_ran(Outcome::of(hub.command(&folder, RUN).env("HF_TOKEN", "secret")));
    assert!(
        hub.requests.lock().unwrap().iter().all(|(line, has_token)| *has_token != line.contains("/storage"))
    );
    assert_eq!(folder.read("cache/hub/models--owner--repo/refs/main"), COMMIT.as_bytes());
    assert_eq!(
        folder.read("cache/hub/models--owner--repo/blobs/bbb"),
        folder.read(&format!("{SNAPSHOT}/my data.bin"))
    );

    hub.becomes(Behaviour::Good);
    assert_ran(hub.run(&folder));
    assert!(hub.requests.lock().unwrap().iter().all(|(line, _)| line.starts_with("HEAD")));
    hub.becomes(Behaviour::Down);
    assert_ran(Outcome::of(hub.command(&folder, RUN).env("HF_HUB_OFFLINE", "1")));
    assert!(hub.requests.lock().unwrap().is_empty());
    assert_ran(hub.run(&folder));
}

#[test]
fn a_download_that_breaks_off_or_is_killed_leaves_nothing_that_passes_for_whole() {
    let (folder, hub) = (Folder::new(), Hub::new("my data.bin", Behaviour::Breaks));
    hub.run(&folder).assert_refused(2, "the download broke off after 2 of 4 bytes");

    let (sender, stalled) = mpsc::channel();
    hub.becomes(Behaviour::Stalls(sender));
    let mut child = hub.command(&folder, RUN).stderr(Stdio::null()).spawn().unwrap();
    let _connection = stalled.recv_timeout(std::time::Duration::from_secs(60));
    child.kill().and_then(|()| child.wait()).unwrap();
    let mut impatient = hub.command(&folder, RUN);
    Outcome::of(impatient.env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).assert_refused(2, "nothing came for 1 s");
    for name in [&format!("{SNAPSHOT}/my data.bin"), "cache/hub/models--owner--repo/blobs/bbb"] {
        assert!(!folder.0.path().join(name).exists());
    }
    hub.becomes(Behaviour::Down);
    hub.run(&folder).assert_refused(2, "cannot reach");
    hub.becomes(Behaviour::Good);
    assert_ran(hub.run(&folder));
}

#[test]
fn wrong_names_are_refused_and_data_outside_the_folder_is_not_fetched() {
    let (folder, hub) = (Folder::new(), Hub::new("../outside.bin", Behaviour::Good));
    hub.run(&folder).assert_refused(2, "leaves the model's folder");
    for (name, cause) in [
        ("hf:owner/repo", "is not like hf:OWNER/REPO/PATH"),
        ("hf:owner/repo/../outside.onnx", "is not like hf:OWNER/REPO/PATH"),
        ("hf:owner/repo/absent.onnx", "no such repository, revision or file"),
    ] {
        Outcome::of(&mut hub.command(&folder, &format!("profile {name}"))).assert_refused(2, cause);
    }
    assert!(hub.requests.lock().unwrap().iter().all(|(line, _)| !line.contains("outside")));
}
