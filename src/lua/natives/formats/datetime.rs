//! The layout of a datetime, and the host's rules for time zones.

use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use crate::lua::failure::Result;
use crate::lua::natives::{Bytes, Natives};
use crate::lua::vm::{Slot, Value};

pub fn register(natives: &mut Natives) {
    natives.plain("datetime_bytes", |epoch: i64, nanos: i32, offset: i16, zone: i16| {
        let parts: [&[u8]; 4] = [
            &epoch.to_le_bytes(),
            &nanos.to_le_bytes(),
            &offset.to_le_bytes(),
            &zone.to_le_bytes(),
        ];
        Ok(Bytes::from(parts.concat()))
    });
    natives.raw("datetime_parts", |_, lua| {
        let Value::Cdata(cdata) = lua.get(Slot(1)) else { return Err("it is not cdata".into()) };
        let Some((epoch, &[a, b, c, d, e, f, g, h])) = cdata.bytes.split_first_chunk() else {
            return Err("the datetime is empty".into());
        };
        lua.push_number(i64::from_le_bytes(*epoch) as f64);
        lua.push_number(i32::from_le_bytes([a, b, c, d]));
        lua.push_number(i16::from_le_bytes([e, f]));
        lua.push_number(i16::from_le_bytes([g, h]));
        Ok(4)
    });

    // A wall-clock time that is skipped or repeated has the offset from before the change.
    natives.plain("zone_offset", |name: String, wall_clock: i64| {
        let wall_clock = Offset::UTC.to_datetime(timestamp(wall_clock)?);
        Ok(match zone(&name)?.to_ambiguous_timestamp(wall_clock).offset() {
            AmbiguousOffset::Unambiguous { offset } => minutes(offset),
            AmbiguousOffset::Gap { before, .. } | AmbiguousOffset::Fold { before, .. } => {
                minutes(before)
            }
        })
    });
    natives.plain("zone_is_dst", |name: String, epoch: i64| {
        Ok(zone(&name)?.to_offset_info(timestamp(epoch)?).dst().is_dst())
    });
    natives.plain("local_offset", |epoch: i64| {
        Ok(minutes(TimeZone::system().to_offset(timestamp(epoch)?)))
    });
}

fn minutes(offset: Offset) -> i32 {
    offset.seconds() / 60
}

fn zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name).map_err(|_| {
        format!("the host has no rules for the time zone {name}; install tzdata").into()
    })
}

/// Gives a time that has the same rules, and is within the library's years. The calendar repeats every 400 years.
fn timestamp(seconds: i64) -> Result<Timestamp> {
    const CYCLE: i64 = 146_097 * 86_400;
    const LIMIT: i64 = 10 * CYCLE;
    let seconds = if seconds > LIMIT { LIMIT + seconds % CYCLE } else { seconds.max(-LIMIT) };
    Timestamp::from_second(seconds).map_err(|error| error.to_string().into())
}
