//! Valkey under the loads that it has an equivalent for, through its own `valkey-benchmark`.
//!
//! A SET stands for a REPLACE, and a GET for a SELECT. Its key and value together are as long as a row.

use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::process::{Process, cpu_time, resident_bytes};
use crate::stages::TUPLE_SIZE;
use crate::support::server::unused_address;
use crate::support::wait_until;
use crate::table::Figure::{self, *};

const KEY_SIZE: usize = "key:000000000000".len();
/// A load first runs for so many round trips, to find how many requests fill its time.
const TRIAL_ROUNDS: u32 = 200;

/// Gives its name with its version, if it is on the path.
pub fn name() -> Option<String> {
    let output = Command::new("valkey-server").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    Some(format!("Valkey {}", text.split_whitespace().find_map(|word| word.strip_prefix("v="))?))
}

struct Valkey {
    child: Child,
    address: SocketAddr,
    rows: u32,
    duration: Duration,
    _folder: TempDir,
}

struct Report {
    thousands_per_second: f64,
    median_us: f64,
    cpu_us: f64,
}

impl Process for Valkey {
    fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Valkey {
    /// It logs each write before it answers, and never rewrites its log or takes a snapshot by itself.
    fn start(appendfsync: &str, (rows, duration): (u32, Duration)) -> Self {
        let (folder, address) =
            (tempfile::tempdir().unwrap(), unused_address().parse::<SocketAddr>().unwrap());
        let child = Command::new("valkey-server")
            .args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()])
            .args(["--appendonly", "yes", "--appendfsync", appendfsync, "--save", ""])
            .args(["--auto-aof-rewrite-percentage", "0"])
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let valkey = Self { child, address, rows, duration, _folder: folder };
        wait_until("Valkey to listen", || TcpStream::connect(address).is_ok());
        valkey
    }

    fn fill(&self) -> Report {
        self.send("set", (4, 256), self.rows, &["--sequential"])
    }

    fn load(&self, command: &str, (connections, depth): (u32, u32)) -> Report {
        let send = |count| self.send(command, (connections, depth), count, &[]);
        let rate = 1000.0 * send(TRIAL_ROUNDS * connections * depth).thousands_per_second;
        send((rate * self.duration.as_secs_f64()) as u32)
    }

    fn send(&self, command: &str, shape: (u32, u32), count: u32, flags: &[&str]) -> Report {
        let mut benchmark = Command::new("valkey-benchmark");
        benchmark.args(["-h", &self.address.ip().to_string(), "-t", command, "--csv"]).args(flags);
        let (port, size) = (self.address.port().into(), (TUPLE_SIZE - KEY_SIZE) as u32);
        let numbers = [port, shape.0, shape.1, count, self.rows, size];
        for (flag, number) in ["-p", "-c", "-P", "-n", "-r", "-d"].into_iter().zip(numbers) {
            benchmark.arg(flag).arg(number.to_string());
        }
        rustix::fs::sync();
        let before = cpu_time(self);
        let output = benchmark.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut table = csv::Reader::from_reader(&output.stdout[..]);
        let (names, row) =
            (table.headers().unwrap().clone(), table.records().next().unwrap().unwrap());
        let figure =
            |name| row[names.iter().position(|it| it == name).unwrap()].parse::<f64>().unwrap();
        Report {
            thousands_per_second: figure("rps") / 1000.0,
            median_us: figure("p50_latency_ms") * 1000.0,
            cpu_us: 1e6 * (cpu_time(self) - before).as_secs_f64() / f64::from(count),
        }
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// `size` is the number of rows, and the length of each load.
pub fn run(stage: &str, size: (u32, Duration), mut record: impl FnMut(Figure, f64)) {
    match stage {
        "requests" => {
            let valkey = Valkey::start("no", size);
            let (empty, fill) = (resident_bytes(&valkey), valkey.fill());
            record(Memory, (resident_bytes(&valkey) - empty) / f64::from(valkey.rows));
            record(Select, valkey.load("get", (4, 256)).thousands_per_second);
            record(Single, valkey.load("set", (1, 1)).median_us);
            let (piped, crowd) = (valkey.load("set", (4, 256)), valkey.load("set", (50, 1)));
            for (rate, cpu, report) in
                [(Fill, FillCpu, fill), (Replace, ReplaceCpu, piped), (Crowd, CrowdCpu, crowd)]
            {
                record(rate, report.thousands_per_second);
                record(cpu, report.cpu_us);
            }
        }
        "fsync" => {
            let valkey = Valkey::start("always", size);
            valkey.fill();
            record(Fsync, valkey.load("set", (4, 64)).thousands_per_second);
            record(FsyncShallow, valkey.load("set", (1, 64)).thousands_per_second);
            record(FsyncSingle, valkey.load("set", (1, 1)).median_us);
        }
        _ => {}
    }
}
