//! Reading an option's value. Flags and variables give text, so every type also accepts text.
//!
//! An error is a phrase that says what the value must be.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use itertools::Itertools;
use toml::Value;
use tracing::Level;

use super::{
    Address, Discovery, ElectionMode, Endpoint, Fencing, Identification, LogFormat, Management,
    QuorumFormula, RebalancerMode, WalIo,
};
use crate::proto::{IndexId, ReplicaId};
use crate::storage::buckets::ShardIndex;
use crate::storage::files::WalMode;
use crate::storage::schema::is_instance_name;

pub type Parsed<T> = Result<T, String>;

/// Anything longer means "never", and adding it to a clock could overflow.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);
const MAX_ADDRESSES: usize = ReplicaId::COUNT;
const MAX_TEXT_LEN: usize = 16 << 10;

pub fn flag(value: &Value) -> Parsed<bool> {
    let words =
        [("true", true), ("false", false), ("1", true), ("0", false), ("yes", true), ("no", false)];
    one_of(value, &words).map_err(|_| "it must be true or false".into())
}

fn number(value: &Value) -> Option<f64> {
    match value {
        Value::Integer(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        Value::String(text) => text.trim().replace('_', "").parse().ok(),
        _ => None,
    }
}

pub fn seconds(value: &Value) -> Parsed<Duration> {
    let seconds = number(value)
        .filter(|seconds| *seconds >= 0.0)
        .ok_or("it must be a number of seconds, such as 0.5")?;
    Ok(Duration::from_secs_f64(seconds.min(FOREVER.as_secs_f64())))
}

/// A period that drives a timer, which zero would make spin.
pub fn period(value: &Value) -> Parsed<Duration> {
    if number(value).is_some_and(|seconds| seconds <= 0.0) {
        return Err("the value must be a positive number".into());
    }
    let period = seconds(value)?;
    if period < Duration::from_millis(1) {
        Err("it must be 0.001 seconds or more".into())
    } else {
        Ok(period)
    }
}

pub fn whole<const MIN: usize, const MAX: usize>(value: &Value) -> Parsed<usize> {
    let number = number(value)
        .filter(|number| number.fract() == 0.0 && (MIN as f64..=MAX as f64).contains(number));
    number.map(|number| number as usize).ok_or_else(|| match MAX {
        usize::MAX => format!("it must be a whole number, {MIN} or more, with no unit"),
        _ => format!("it must be a whole number from {MIN} to {MAX}, with no unit"),
    })
}

pub fn at_least<const MIN: usize>(value: &Value) -> Parsed<usize> {
    whole::<MIN, { usize::MAX }>(value)
}

fn is_unset(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().is_empty())
}

pub fn optional_count(value: &Value) -> Parsed<Option<usize>> {
    optional_up_to::<{ usize::MAX }>(value)
}

pub fn optional_up_to<const MAX: usize>(value: &Value) -> Parsed<Option<usize>> {
    if is_unset(value) { Ok(None) } else { whole::<0, MAX>(value).map(Some) }
}

pub fn path(value: &Value) -> Parsed<PathBuf> {
    value
        .as_str()
        .filter(|text| !text.is_empty())
        .map(PathBuf::from)
        .ok_or_else(|| "it must be a path".into())
}

pub fn optional_path(value: &Value) -> Parsed<Option<PathBuf>> {
    if is_unset(value) { Ok(None) } else { path(value).map(Some) }
}

pub fn optional_socket(value: &Value) -> Parsed<Option<Endpoint>> {
    match &addresses(value).map_err(|_| "it must be a port, or host:port")?[..] {
        [] => Ok(None),
        [Address { endpoint: endpoint @ Endpoint::Tcp { .. }, login: None, tls: None }] => {
            Ok(Some(endpoint.clone()))
        }
        _ => {
            Err("it must be one port or host:port; for TLS or a login, put a proxy in front".into())
        }
    }
}

pub fn uuid<T: FromStr>(value: &Value) -> Parsed<Option<T>> {
    if is_unset(value) {
        return Ok(None);
    }
    let text = value.as_str().map(str::trim).filter(|text| text.contains(|c| !"0-".contains(c)));
    let uuid = text.and_then(|text| text.parse().ok());
    uuid.map(Some).ok_or_else(|| {
        "it must be a UUID other than nil, such as aaaaaaaa-0000-4000-8000-000000000001".into()
    })
}

/// Tarantool lowers the case too.
pub fn instance_name(value: &Value) -> Parsed<Option<String>> {
    if is_unset(value) {
        return Ok(None);
    }
    let name = value.as_str().map(|text| text.trim().to_ascii_lowercase());
    name.filter(|name| is_instance_name(name)).map(Some).ok_or_else(|| {
        "it must be up to 63 ASCII letters, digits, '-' and '_', and start with a letter".into()
    })
}

pub fn one_of<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Parsed<T> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
    choice.map(|(_, choice)| *choice).ok_or_else(|| {
        let names = choices.iter().map(|(name, _)| format!("'{name}'")).join(", ");
        format!("the value must be one of the following strings: {names}")
    })
}

pub const WAL_MODES: &[(&str, WalMode)] =
    &[("none", WalMode::None), ("write", WalMode::Write), ("fsync", WalMode::Fsync)];

pub fn wal_mode(value: &Value) -> Parsed<WalMode> {
    one_of(value, WAL_MODES)
}

pub fn wal_io(value: &Value) -> Parsed<WalIo> {
    one_of(value, &[("auto", WalIo::Auto), ("io_uring", WalIo::Ring), ("plain", WalIo::Plain)])
}

pub const ELECTION_MODES: &[(&str, ElectionMode)] = {
    use ElectionMode::{Candidate, Manual, Off, Voter};
    &[("off", Off), ("voter", Voter), ("candidate", Candidate), ("manual", Manual)]
};

pub fn election_mode(value: &Value) -> Parsed<ElectionMode> {
    one_of(value, ELECTION_MODES)
}

pub fn name_of<T: PartialEq>(value: T, names: &[(&'static str, T)]) -> &'static str {
    names.iter().find(|(_, named)| *named == value).map_or("", |(name, _)| name)
}

pub fn fencing(value: &Value) -> Parsed<Fencing> {
    one_of(value, &[("off", Fencing::Off), ("soft", Fencing::Soft), ("strict", Fencing::Strict)])
}

pub fn quorum(value: &Value) -> Parsed<QuorumFormula> {
    value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
}

pub fn log_format(value: &Value) -> Parsed<LogFormat> {
    one_of(value, &[("plain", LogFormat::Plain), ("json", LogFormat::Json)])
}

pub fn amount(value: &Value) -> Parsed<f64> {
    number(value)
        .filter(|number| (0.0..=1e15).contains(number))
        .ok_or_else(|| "it must be a number, 0 or more".into())
}

pub fn optional_period(value: &Value) -> Parsed<Option<Duration>> {
    if is_unset(value) { Ok(None) } else { period(value).map(Some) }
}

/// Text or a number.
pub fn label(value: &Value) -> Parsed<Option<String>> {
    match value {
        Value::String(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
        Value::Integer(number) => Ok(Some(number.to_string())),
        _ => Err("it must be text or a whole number".into()),
    }
}

pub fn bucket_count(value: &Value) -> Parsed<u32> {
    whole::<1, 1_000_000>(value).map(|count| count as u32)
}

pub fn shard_index(value: &Value) -> Parsed<ShardIndex> {
    let name = label(value)?.ok_or("it must be an index's name or number")?;
    Ok(name.parse().map_or(ShardIndex::Named(name), |id| ShardIndex::Numbered(IndexId(id))))
}

pub fn identification(value: &Value) -> Parsed<Identification> {
    one_of(value, &[Identification::Uuid, Identification::Name].map(|mode| (mode.name(), mode)))
}

pub fn management(value: &Value) -> Parsed<Management> {
    use Management::{Auto, Manual};
    one_of(value, &[("auto", Auto), ("manual", Manual), ("manual_access", Manual)])
}

pub fn rebalancer_mode(value: &Value) -> Parsed<RebalancerMode> {
    use RebalancerMode::{Auto, Manual, Off};
    one_of(value, &[("auto", Auto), ("manual", Manual), ("off", Off)])
}

pub fn discovery(value: &Value) -> Parsed<Discovery> {
    one_of(value, &[("on", Discovery::On), ("once", Discovery::Once), ("off", Discovery::Off)])
}

/// Tarantool's names, or their positions in this list.
pub fn log_level(value: &Value) -> Parsed<Level> {
    let levels = [
        ("fatal", Level::ERROR),
        ("syserror", Level::ERROR),
        ("error", Level::ERROR),
        ("crit", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("verbose", Level::DEBUG),
        ("debug", Level::TRACE),
    ];
    whole::<0, 7>(value).map(|position| levels[position].1).or_else(|_| one_of(value, &levels))
}

/// A list, or text with commas between names.
pub fn names(value: &Value) -> Parsed<Vec<String>> {
    let names = match value {
        Value::Array(items) => items.iter().map(names).flatten_ok().try_collect()?,
        Value::String(text) => text
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(str::to_owned)
            .collect(),
        _ => return Err("it must be a list of names, such as [\"users\", \"orders\"]".into()),
    };
    Ok(Vec::into_iter(names).sorted().dedup().collect())
}

/// A list, a lone port, text with commas between addresses, or Tarantool's table of `uri` and `params`.
pub fn addresses(value: &Value) -> Parsed<Vec<Address>> {
    let mut addresses = Vec::new();
    collect_addresses(value, &mut addresses)
        .map_err(|problem| format!("address {}: {problem}", addresses.len() + 1))?;
    if addresses.len() > MAX_ADDRESSES {
        return Err(format!("it may have at most {MAX_ADDRESSES} addresses"));
    }
    Ok(addresses)
}

fn collect_addresses(value: &Value, addresses: &mut Vec<Address>) -> Parsed<()> {
    match value {
        Value::Array(items) => {
            items.iter().try_for_each(|item| collect_addresses(item, addresses))?
        }
        Value::String(text) if text.len() > MAX_TEXT_LEN => {
            return Err(format!("it is longer than {MAX_TEXT_LEN} bytes"));
        }
        Value::Table(table) if table.keys().all(|key| key == "uri" || key == "params") => {
            let mut found = Vec::new();
            if let Some(uri) = table.get("uri") {
                collect_addresses(uri, &mut found)?;
            }
            let address =
                found.into_iter().exactly_one().map_err(|_| "its uri must be one address")?;
            let parameters = match table.get("params") {
                Some(Value::Table(parameters)) => parameters.clone(),
                None => toml::Table::new(),
                // Lua has no empty map.
                Some(Value::Array(none)) if none.is_empty() => toml::Table::new(),
                Some(_) => return Err("its params must be a table".into()),
            };
            let parameters = parameters
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()));
            addresses.push(address.with_parameters(parameters)?);
        }
        Value::Integer(port) => addresses.push(port.to_string().parse()?),
        Value::String(text) => {
            if let Ok(list @ Value::Array(_)) = text.trim().parse() {
                return collect_addresses(&list, addresses);
            }
            let mut pieces = text.split(',');
            while let Some(piece) = pieces.next() {
                let mut address = piece.to_owned();
                // A comma may be part of a password: `user:pass` is no address until its `@` comes.
                while address.contains(':')
                    && !address.contains('@')
                    && address.parse::<Address>().is_err()
                {
                    let Some(more) = pieces.next() else { break };
                    address = format!("{address},{more}");
                }
                if !address.trim().is_empty() {
                    addresses.push(address.parse()?);
                }
            }
        }
        _ => return Err("it must be text, such as \"user:password@host:3301\"".into()),
    }
    Ok(())
}
