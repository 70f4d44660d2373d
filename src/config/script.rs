//! The options as a script gives them, and as it sees them in `box.cfg`.

use std::collections::BTreeMap;

use toml::Value;

use super::calls::{changes, refusal};
use super::{Address, Config};
use crate::proto::{Code, Result};

const WITH_PASSWORDS: [&str; 4] = ["credentials", "listen", "replication", "sharding"];

/// Lua may never take less than this, or no script could run to raise the limit again.
const MIN_LUA_MEMORY: usize = 8 << 20;
const MAX_DEFAULT_LUA_MEMORY: usize = 2 << 30;

/// Gives a flag's text the type that a script expects.
fn typed(value: Value) -> Option<Value> {
    let Value::String(text) = &value else { return Some(value) };
    let number = || text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float);
    (!text.is_empty())
        .then(|| text.parse().ok().map(Value::Boolean).or_else(number).unwrap_or(value.clone()))
}

fn shown(addresses: &[Address]) -> Option<Value> {
    match addresses {
        [] => None,
        [only] => Some(only.to_string().into()),
        all => Some(Vec::from_iter(all.iter().map(Address::to_string)).into()),
    }
}

impl Config {
    pub(super) fn note_spelling(&mut self, name: &'static str, value: Option<&Value>) {
        match value.filter(|_| !WITH_PASSWORDS.contains(&name)) {
            Some(value) => self.spelled.insert(name, value.clone()),
            None => self.spelled.remove(name),
        };
    }

    /// Gives the options of a node that a script starts with this encoded map. It listens nowhere unless that says so.
    pub(crate) fn of_script(options: &[u8]) -> Result<Self> {
        let options = changes(options).ok_or_else(|| {
            Code::ILLEGAL_PARAMS.error(
                "box.cfg takes one table of option names to text, numbers, booleans or lists",
            )
        })?;
        let mut config = Self { listen: Vec::new(), ..Self::default() };
        for (name, value) in options.iter().filter(|(_, value)| value.is_some()) {
            config.set_value(name, value.as_ref()).map_err(refusal)?;
        }
        Ok(config)
    }

    /// Gives each option that has a value. Addresses are without their passwords.
    pub(crate) fn values(&self, default_memory: usize) -> BTreeMap<&'static str, Value> {
        let value_of = |name, default: &str| match name {
            "listen" => shown(&self.listen),
            "replication" => shown(&self.replication),
            "read_only" => Some(self.read_only.into()),
            "data_dir" => Some(self.data_dir.display().to_string().into()),
            "memtx_memory" => {
                Some(Value::Float(self.memtx_memory.unwrap_or(default_memory) as f64))
            }
            "lua_memory" => Some(Value::Float(self.lua_limit(default_memory) as f64)),
            _ => typed(self.spelled.get(name).cloned().unwrap_or(default.into())),
        };
        Self::OPTIONS
            .iter()
            .filter_map(|it| Some((it.name, value_of(it.name, it.default)?)))
            .collect()
    }

    /// `default_memory` is the default of `memtx_memory`.
    pub(crate) fn lua_limit(&self, default_memory: usize) -> usize {
        self.lua_memory
            .unwrap_or(MAX_DEFAULT_LUA_MEMORY.min(default_memory / 2))
            .max(MIN_LUA_MEMORY)
    }
}
