//! The clocks, and the log.

use rustix::time::{ClockId, clock_gettime};
use tracing::{debug, error, info, warn};

use super::{Bytes, Natives, count};
use crate::lua::vm::Slot;

pub fn register(natives: &mut Natives) {
    // It takes the clock's number, and whether to give nanoseconds as cdata.
    natives.raw("clock", |_, lua| {
        let clocks = [
            ClockId::Realtime,
            ClockId::Monotonic,
            ClockId::ProcessCPUTime,
            ClockId::ThreadCPUTime,
        ];
        let time =
            clock_gettime(*clocks.get(count::<usize>(lua, 1)?).ok_or("there is no such clock")?);
        match lua.get(Slot(2)).is_true() {
            true => lua.push_wide((time.tv_sec * 1_000_000_000 + time.tv_nsec) as u64, true),
            false => lua.push_number(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9),
        }
        Ok(1)
    });
    natives.plain("log", |level: u8, message: Bytes, module: Option<String>| {
        let (message, module) = (line_of(&message), module.as_deref());
        match level {
            ..=3 => error!(module, "{message}"),
            4 => warn!(module, "{message}"),
            5 => info!(module, "{message}"),
            _ => debug!(module, "{message}"),
        }
        Ok(())
    });
}

/// A script's text may be a client's, so it can neither forge a line nor be of any length.
fn line_of(message: &[u8]) -> String {
    const MAX_LEN: usize = 16 << 10;
    let text = String::from_utf8_lossy(&message[..message.len().min(MAX_LEN)]);
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let lines = text
        .lines()
        .map(|line| line.trim_start_matches('\t').chars().map(escape).collect::<String>());
    Vec::from_iter(lines).join("\n    ")
}
