//! The part of the API that is written in Lua, and starting it.

use std::ffi::CString;

use super::vm::{Lua, Slot, Value};
use super::{Runtime, natives};

macro_rules! sources {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("lib/", $name, ".lua")))),*] };
}

/// `boot` says which of these a script can `require`, and under which names.
const SOURCES: &[(&str, &str)] = sources!(
    "boot" "main" "loader" "sandbox" "triggers" "additions"
    "box/init" "box/call" "box/cfg" "box/codes" "box/consumers" "box/ctl" "box/error" "box/func" "box/index" "box/info" "box/index_def"
    "box/objects" "box/sequence" "box/session" "box/space" "box/space_def" "box/transaction" "box/tuple" "box/user"
    "box/watch" "box/arguments" "box/system"
    "fiber" "channel" "clock" "log" "msgpack" "serializer"
    "decimal" "uuid" "datetime" "interval" "varbinary" "digest" "json" "yaml" "utf8" "uri"
    "datetime/calendar" "datetime/fields" "datetime/format" "datetime/parse" "datetime/zones" "datetime/zone_numbers" "strings"
    "config" "config/code" "fun" "checks" "strict" "tap" "compat" "crud" "crud_role" "vshard"
    "errno" "fio" "os" "socket" "popen" "http_client" "net_box" "console"
    "host" "fio/file" "fio/names" "socket/names" "socket/object" "net_box/wire" "net_box/transport" "net_box/future"
    "net_box/spaces" "net_box/watchers" "net_box/itself" "console/evaluate" "console/complete" "console/lua_output" "console/server"
    "console/terminal"
);

/// Tarantool has these modules built in, or beside it.
pub const MISSING_MODULES: &str = "buffer crypto csv error iconv key_def merger metrics pickle pwd swim title trigger version xlog";

/// Pushes the compiled file of this name. Returns false if there is none.
pub fn push_source(lua: &mut Lua, name: &[u8]) -> bool {
    let Some((name, source)) = SOURCES.iter().find(|(own, _)| own.as_bytes() == name) else {
        return false;
    };
    lua.load(source, &CString::new(format!("@builtin/{name}.lua")).expect("a name has no zero"));
    true
}

pub fn load(runtime: &Runtime) -> Result<(), String> {
    let mut lua = runtime.vm.main();
    let loaded = runtime.vm.protected(&mut lua, |lua| {
        push_source(lua, b"boot");
        natives::push_all(runtime, lua);
        lua.push_bool(runtime.is_trusted());
        lua.call(Slot(1), Some(0));
    });
    loaded.map_err(|traceback| match lua.last() {
        Value::Str(text) => format!("{}\n{traceback}", String::from_utf8_lossy(text)),
        _ => traceback,
    })
}
