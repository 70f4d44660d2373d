//! A lycosa or Tarantool process, with a directory and an address that outlive its restarts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::client::{AUTH, CALL, REPLACE};
use super::{Client, Json, SPACE, json, wait_for, wait_until};

pub const PASSWORD: &str = "wolf-spider";

#[derive(Clone)]
pub enum Program {
    Lycosa,
    Router,
    Tarantool(OsString),
}

pub struct Server {
    pub program: Program,
    pub address: String,
    folder: TempDir,
    options: BTreeMap<String, Json>,
    /// The variables with which a library is preloaded into it.
    preload: Vec<(&'static str, OsString)>,
    /// The Lua function that Tarantool gives its options to.
    pub lua_cfg: String,
    child: Option<Child>,
}

/// Each test process has a loopback address of its own, and the ports lie below those that the
/// system hands out, so an address is still free when its server restarts.
pub fn unused_address() -> String {
    static PORT: AtomicU16 = AtomicU16::new(20_000);
    let host = Ipv4Addr::from_bits(0x7f40_0000 + std::process::id());
    format!("{host}:{}", PORT.fetch_add(1, Ordering::Relaxed))
}

/// Their default depends on the machine, so half of the tests get two and the others none. `TEST_IO_THREADS` sets
/// it for all. A benchmark is no test, and keeps the default.
fn io_threads_of_test() -> Option<u32> {
    let test = std::thread::current().name().filter(|name| name.contains("::"))?.to_owned();
    let by_name = || test.bytes().map(u32::from).sum::<u32>() % 2 * 2;
    Some(std::env::var("TEST_IO_THREADS").map_or_else(|_| by_name(), |it| it.parse().unwrap()))
}

pub fn lycosa_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lycosa"));
    command.env_clear().stdin(Stdio::null());
    command
}

impl Server {
    pub fn new(program: Program) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("data")).unwrap();
        let server = Self {
            program,
            address: unused_address(),
            folder,
            options: BTreeMap::new(),
            preload: Vec::new(),
            lua_cfg: "box.cfg".into(),
            child: None,
        };
        // Quick retries, yet two seconds of patience for a machine that is busy with other tests.
        server.with("replication_timeout", 0.5)
    }

    pub fn lycosa() -> Self {
        Self::new(Program::Lycosa)
    }

    pub fn with(mut self, option: &str, value: impl Into<Json>) -> Self {
        self.set(option, value);
        self
    }

    /// For the next start.
    pub fn set(&mut self, option: &str, value: impl Into<Json>) {
        self.options.insert(option.to_owned(), value.into());
    }

    pub fn unset(&mut self, option: &str) {
        self.options.remove(option);
    }

    pub fn on_a_disk_of(self, bytes: u64) -> Self {
        let directory = self.data_dir().into();
        // The ring would go past the library.
        self.with("wal_io", "plain").preloading(
            "quota",
            &[("QUOTA_DIR", directory), ("QUOTA_BYTES", bytes.to_string().into())],
        )
    }

    pub fn with_a_clock_ahead(self, seconds: i32) -> Self {
        self.preloading("skewed_clock", &[("CLOCK_SKEW", seconds.to_string().into())])
    }

    /// `name` is that of a C file beside this one.
    fn preloading(mut self, name: &str, variables: &[(&'static str, OsString)]) -> Self {
        let source = format!("{}/tests/suite/support/{name}.c", env!("CARGO_MANIFEST_DIR"));
        let (library, mut compiler) = (self.folder.path().join("preload.so"), Command::new("cc"));
        assert!(
            compiler
                .args(["-shared", "-fPIC", &source, "-o"])
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
        self.preload = [variables, &[("LD_PRELOAD", library.into())]].concat();
        self
    }

    /// It runs this Lua once it has loaded.
    pub fn with_app(self, script: &str) -> Self {
        let path = self.folder.path().join("app.lua");
        fs::write(&path, script).unwrap();
        self.with("app", path.to_str().unwrap())
    }

    pub fn following(self, peers: &[&Self]) -> Self {
        self.with("replication", uris(peers))
    }

    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    /// Started, with an empty [`SPACE`].
    pub fn with_space(self) -> Self {
        let server = self.started();
        server.client().create_space(SPACE, json!({}));
        server
    }

    pub fn uri(&self) -> String {
        format!("admin:{PASSWORD}@{}", self.address)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Oldest first.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.data_dir()).unwrap().map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
        paths.sort();
        paths
    }

    /// For damage that the redo file is not to mend, as if it lay further back in the log.
    pub fn remove_redo_file(&self) {
        self.files("redo").iter().for_each(|redo| fs::remove_file(redo).unwrap());
    }

    pub fn empty_directory(&self) {
        fs::remove_dir_all(self.data_dir()).unwrap();
        fs::create_dir(self.data_dir()).unwrap();
    }

    /// Of all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap_or_default())
            .into_owned()
    }

    pub fn command(&self) -> Command {
        let mut options = self.options.clone();
        options.entry("listen".into()).or_insert(self.address.clone().into());
        match &self.program {
            Program::Lycosa | Program::Router => {
                if let Some(count) = io_threads_of_test() {
                    options.entry("io_threads".into()).or_insert(count.into());
                }
                let file = self.folder.path().join("lycosa.toml");
                fs::write(
                    &file,
                    options
                        .iter()
                        .map(|(name, value)| format!("{name} = {value}\n"))
                        .collect::<String>(),
                )
                .unwrap();
                let mut command = lycosa_command();
                match self.program {
                    Program::Router => command.arg("router"),
                    _ => command.arg("run").arg("--data-dir").arg(self.data_dir()),
                };
                command.arg("--config").arg(file);
                command.env("LYCOSA_ADMIN_PASSWORD", PASSWORD);
                command.envs(self.preload.iter().cloned());
                command
            }
            Program::Tarantool(binary) => {
                let file = self.folder.path().join("init.lua");
                let app = options.remove("app").map(|path| format!("dofile({path})"));
                let script = format!(
                    "local is_new = #require('fio').glob('*.snap') == 0
                     local cfg = {}
                     cfg(require('json').decode([=[{}]=]))
                     if is_new and box.info.id == 1 then box.schema.user.passwd('admin', '{PASSWORD}') end
                     {}",
                    self.lua_cfg,
                    json!(options),
                    app.unwrap_or_default()
                );
                fs::write(&file, script).unwrap();
                let mut command = Command::new(binary);
                command.arg(file).current_dir(self.data_dir()).stdin(Stdio::null());
                command.envs(self.preload.iter().cloned());
                command
            }
        }
    }

    pub fn spawn_with(&mut self, mut command: Command) {
        assert!(self.child.is_none(), "it is running already");
        let log =
            File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        self.child =
            Some(command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")));
    }

    pub fn spawn(&mut self) {
        self.spawn_with(self.command());
    }

    /// Returns once it has loaded. It may be an orphan.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        self.wait_until_loaded();
    }

    #[track_caller]
    pub fn wait_until_loaded(&mut self) {
        wait_until("a server to load", || {
            assert_eq!(self.child.as_mut().unwrap().try_wait().unwrap(), None, "it exited");
            let info = self.try_client().and_then(|mut client| {
                client.exchange(CALL, json!({"34": "box.info", "33": []})).ok()
            });
            info.and_then(|info| info.outcome().ok())
                .is_some_and(|info| info[0]["status"] != "loading")
        });
    }

    /// Returns the last line of its log.
    #[track_caller]
    pub fn fail_to_start(&mut self) -> String {
        self.spawn();
        assert_eq!(self.wait_for_exit().code(), Some(1));
        self.log().lines().last().unwrap().to_owned()
    }

    pub fn is_spawned(&self) -> bool {
        self.child.is_some()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let status =
            wait_for("a server to exit", || self.child.as_mut().unwrap().try_wait().unwrap());
        self.child = None;
        status
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait_for_exit().success());
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_for_exit();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    pub fn try_client(&self) -> Option<Client> {
        let mut client = Client::connect(&self.address).ok()?;
        client.exchange(AUTH, client.login_body("admin", PASSWORD)).ok()?.outcome().ok()?;
        Some(client)
    }

    /// Logged in as `admin`.
    #[track_caller]
    pub fn client(&self) -> Client {
        self.try_client().expect("cannot log in")
    }

    /// Through lycosa's control socket.
    #[track_caller]
    pub fn operator(&self) -> Client {
        let address = format!("unix/:{}/control.sock", self.data_dir().display());
        wait_for("the control socket", || Client::connect(&address).ok())
    }

    #[track_caller]
    pub fn info(&self) -> Json {
        self.client().call("box.info", json!([])).unwrap()
    }

    pub fn tuples(&self) -> Vec<Json> {
        self.client().tuples(SPACE)
    }

    /// Replaces a tuple of [`SPACE`].
    #[track_caller]
    pub fn put(&self, tuple: Json) {
        self.client().request(REPLACE, json!({"16": SPACE, "33": tuple})).unwrap();
    }

    pub fn snapshot(&self) {
        assert_eq!(self.client().call("box.snapshot", json!([])), Ok(json!("ok")));
    }

    /// Now, and after restarts.
    #[track_caller]
    pub fn configure(&mut self, option: &str, value: impl Into<Json>) {
        self.set(option, value);
        self.client().call("box.cfg", json!([{option: self.options[option]}])).unwrap();
    }

    /// The entry of `box.info.replication` for the member `id`.
    pub fn link(&self, id: u32) -> Json {
        self.info()["replication"][id.to_string()].clone()
    }

    /// Returns the link once it has this status.
    #[track_caller]
    pub fn wait_for_upstream(&self, id: u32, status: &str) -> Json {
        let what = format!("the link to member {id} to be {status}");
        wait_for(&what, || {
            Some(self.link(id)["upstream"].clone()).filter(|upstream| upstream["status"] == status)
        })
    }

    #[track_caller]
    pub fn wait_until_running(&self) {
        wait_until("a server to stop being an orphan", || self.info()["status"] == "running");
    }

    /// Tarantool 2.6 is `running` a moment before it is.
    #[track_caller]
    pub fn wait_until_writable(&self) {
        wait_until("a server to take writes", || self.info()["ro"] == false);
    }

    #[track_caller]
    pub fn wait_for_downstream(&self, id: u32, status: &str) -> Json {
        let what = format!("the link from member {id} to be {status}");
        wait_for(&what, || {
            Some(self.link(id)["downstream"].clone()).filter(|link| link["status"] == status)
        })
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log to say {text:?}"), || self.logged(text) > 0);
    }

    /// Without the local component.
    pub fn vclock(&self) -> BTreeMap<String, u64> {
        let mut vclock: BTreeMap<String, u64> =
            serde_json::from_value(self.info()["vclock"].clone()).unwrap();
        vclock.remove("0");
        vclock
    }

    /// How often `text` stands in its log.
    pub fn logged(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
        if std::thread::panicking() {
            let log = self.log();
            let tail = &log.lines().collect::<Vec<_>>()[log.lines().count().saturating_sub(40)..];
            eprintln!("---- the log of {} ----\n{}", self.address, tail.join("\n"));
        }
    }
}

pub fn uris(servers: &[&Server]) -> Vec<String> {
    servers.iter().map(|server| server.uri()).collect()
}

/// Makes running members follow each other, and waits until they all do.
#[track_caller]
pub fn mesh<const N: usize>(mut servers: [&mut Server; N]) {
    let list = servers.each_ref().map(|server| server.uri()).to_vec();
    let ids = servers.each_ref().map(|server| server.info()["id"].as_u64().unwrap() as u32);
    converged(&servers.each_ref().map(|server| &**server));
    servers.iter_mut().for_each(|server| server.configure("replication", list.clone()));
    for (server, own) in servers.iter().zip(ids) {
        ids.iter()
            .filter(|id| **id != own)
            .for_each(|id| _ = server.wait_for_upstream(*id, "follow"));
        server.wait_until_running();
    }
}

/// Waits until the servers are at one position, checks that they agree on [`SPACE`], and returns it.
#[track_caller]
pub fn converged(servers: &[&Server]) -> Vec<Json> {
    wait_until("equal vclocks", || {
        servers.windows(2).all(|pair| pair[0].vclock() == pair[1].vclock())
    });
    let tuples = servers[0].tuples();
    for server in &servers[1..] {
        assert!(server.tuples() == tuples, "{} and {} differ", servers[0].address, server.address);
    }
    tuples
}

/// Runs `lycosa diff`. Returns its exit status and all that it prints.
pub fn diff(a: &Server, b: &Server, flags: &[&str]) -> (i32, String) {
    let output = lycosa_command().args(["diff", &a.uri(), &b.uri()]).args(flags).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
