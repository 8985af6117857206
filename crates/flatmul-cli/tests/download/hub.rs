//! A hub on this machine's loopback, and a user of it with an empty cache.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use flatmul_llm::checkpoint::random;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const COMMIT: &str = "c0ffee";
pub const WEIGHTS: &str = "model.safetensors";

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub start: usize,
    pub token: Option<String>,
}

impl Request {
    pub fn is_for(&self, file: &str) -> bool {
        self.path.ends_with(&format!("/{file}"))
    }

    pub fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.is_for(file)
    }

    pub fn is_for_listing(&self) -> bool {
        self.path.ends_with("/api/models/owner/name/revision/main")
    }
}

#[derive(Default)]
pub struct Response {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// Whether the connection stays open after the body, until the client leaves.
    pub stalls: bool,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: [("content-length", body.len().to_string())].into(), body, stalls: false }
    }

    pub fn with(mut self, header: &'static str, value: &str) -> Self {
        self.headers.insert(header, value.to_owned());
        self
    }
}

/// Where a hub tells the files' hashes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hashes {
    InTree,
    InAnswerToHead,
    Nowhere,
}

/// Changes the right response into the one that is sent.
type Fault = Box<dyn Fn(&Request, &mut Response) + Send>;

pub struct State {
    pub commit: &'static str,
    pub files: BTreeMap<String, Vec<u8>>,
    pub hashes: Hashes,
    fault: Fault,
    requests: Vec<Request>,
}

pub struct Hub {
    pub state: Arc<Mutex<State>>,
    pub address: String,
    pub home: TempDir,
}

pub fn hash(name: &str, bytes: &[u8]) -> String {
    let digest = if is_lfs(name) {
        digest(&SHA256, bytes)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
    };
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_lfs(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl State {
    fn answer(&self, request: &Request) -> Response {
        if request.is_for_listing() {
            let siblings = Value::from_iter(self.files.keys().map(|name| json!({ "rfilename": name })));
            return Response::new(200, json!({ "sha": self.commit, "siblings": siblings }).to_string());
        }
        if request.path.contains("/tree/") && self.hashes == Hashes::InTree {
            let entries = self.files.iter().map(|(name, bytes)| {
                let (size, hash) = (bytes.len(), hash(name, bytes));
                if is_lfs(name) {
                    json!({ "path": name, "size": size, "oid": "0".repeat(40), "lfs": { "oid": hash } })
                } else {
                    json!({ "path": name, "size": size, "oid": hash })
                }
            });
            return Response::new(200, Value::from_iter(entries).to_string());
        }
        let name = request
            .path
            .split_once(&format!("/resolve/{}/", self.commit))
            .map(|(_, name)| name.replace("%20", " "));
        let Some((name, bytes)) = name.and_then(|name| self.files.get_key_value(&name)) else {
            return Response::new(404, "");
        };
        let Some(rest) = bytes.get(request.start..) else { return Response::new(416, "") };
        let tells = self.hashes == Hashes::InAnswerToHead && request.method == "HEAD";
        let etag = if tells { hash(name, bytes) } else { "5f3a-1c".to_owned() };
        Response::new(if request.start > 0 { 206 } else { 200 }, rest).with("etag", &format!("\"{etag}\""))
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let words = Vec::from_iter(head[0].split(' '));
    let request = Request {
        method: words[0].to_owned(),
        path: words[1].to_owned(),
        start: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        token: header("authorization: Bearer ").map(str::to_owned),
    };
    let response = {
        let mut state = state.lock().unwrap();
        let mut response = state.answer(&request);
        (state.fault)(&request, &mut response);
        state.requests.push(request.clone());
        response
    };
    let headers =
        String::from_iter(response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    stream.write_all(
        format!("HTTP/1.1 {} \r\n{headers}connection: close\r\n\r\n", response.status).as_bytes(),
    )?;
    if request.method == "GET" {
        stream.write_all(&response.body)?;
    }
    if response.stalls {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

impl Hub {
    /// Serves a small model as `owner/name`. The user has the same one in the folder `model`.
    pub fn new(hashes: Hashes) -> Self {
        let home = TempDir::new().unwrap();
        let model = home.path().join("model");
        let mut config = random::preset("tiny").unwrap();
        for (key, size) in [
            ("hidden_size", 128),
            ("intermediate_size", 128),
            ("num_hidden_layers", 1),
            ("num_attention_heads", 2),
        ] {
            config[key] = size.into();
        }
        random::write(&model, &config, 0, |_| None).unwrap();
        let entries = fs::read_dir(model).unwrap().map(Result::unwrap);
        let files =
            entries.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()));
        let state = State {
            commit: COMMIT,
            files: files.collect(),
            hashes,
            fault: Box::new(|_, _| ()),
            requests: vec![],
        };
        let state = Arc::new(Mutex::new(state));
        Self { address: listen(&state), state, home }
    }

    /// Starts a second server with the same files, and returns its address.
    pub fn add_server(&self) -> String {
        listen(&self.state)
    }

    pub fn add(&self, name: &str, bytes: &str) {
        self.state.lock().unwrap().files.insert(name.to_owned(), bytes.into());
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        self.state.lock().unwrap().files[name].clone()
    }

    pub fn spoil(&self, fault: impl Fn(&Request, &mut Response) + Send + 'static) {
        self.state.lock().unwrap().fault = Box::new(fault);
    }

    pub fn mend(&self) {
        self.spoil(|_, _| ());
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// The first byte of each download of `file` since the last call.
    pub fn starts(&self, file: &str) -> Vec<usize> {
        self.requests().iter().filter(|request| request.gets(file)).map(|request| request.start).collect()
    }

    pub fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--name")
    }

    pub fn cached(&self, name: &str) -> PathBuf {
        self.repository().join("snapshots").join(COMMIT).join(name)
    }

    /// Puts a file in the cache as a client does that keeps no listing and makes no links.
    pub fn plant(&self, name: &str, bytes: &[u8]) {
        for (path, bytes) in
            [(self.cached(name), bytes), (self.repository().join("refs/main"), COMMIT.as_bytes())]
        {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    pub fn plant_all(&self) {
        self.state.lock().unwrap().files.iter().for_each(|(name, bytes)| self.plant(name, bytes));
    }

    /// A command that knows of no hub, token or proxy but ours.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.current_dir(&self.home).env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.address);
        command
    }

    pub fn generate(&self, model: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_flatmul"));
        command.args(["generate", "hi", "--device", "cpu", "--max-tokens", "2", "--json", "--model", model]);
        command
    }

    pub fn online(&self, model: &str) -> Outcome {
        run(&mut self.generate(model))
    }

    pub fn offline(&self, model: &str) -> Outcome {
        run(self.generate(model).env("HF_HUB_OFFLINE", "1"))
    }
}

fn listen(state: &Arc<Mutex<State>>) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let address = format!("http://{}", listener.local_addr().unwrap());
    // A client may leave before the response is whole, which is no fault of the server's.
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream, &state))));
    address
}

/// The tokens of the prompt and the answer, or the error.
pub type Outcome = Result<[Value; 2], String>;

pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let object: Value = serde_json::from_slice(&output.stdout).unwrap();
    Ok(["prompt_tokens", "tokens"].map(|key| object.get(key).unwrap().clone()))
}

#[track_caller]
pub fn assert_fails(outcome: Outcome, words: &[&str]) {
    let said = outcome.unwrap_err();
    let error = &said[said.find("error: ").unwrap_or(said.len())..];
    assert!(words.iter().all(|word| error.contains(word)), "expected {words:?} in: {said}");
}
