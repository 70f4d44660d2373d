-- Which modules a script can require, and the guards on LuaJIT's own functions.

local native, import = ...
local runtime = import('runtime')
local globals = runtime.globals

local loader = {}

-- Each has the name of its file.
loader.modules = {
    checks = 'checks', clock = 'clock', compat = 'compat', config = 'config', datetime = 'datetime', decimal = 'decimal',
    digest = 'digest', errno = 'errno', fiber = 'fiber', fun = 'fun', json = 'json', log = 'log', msgpack = 'msgpack',
    msgpackffi = 'msgpack', strict = 'strict', tap = 'tap', uri = 'uri', utf8 = 'utf8', uuid = 'uuid',
    varbinary = 'varbinary', yaml = 'yaml', console = 'console', box = 'box/init', crud = 'crud', vshard = 'vshard',
    ['roles.crud-router'] = 'crud_role', ['roles.crud-storage'] = 'crud_role',
}
loader.host_modules = {
    fio = 'fio', socket = 'socket', popen = 'popen', ['http.client'] = 'http_client', ['net.box'] = 'net_box',
}

local versions = native.versions()
globals._TARANTOOL = ('%s-0-lycosa-%s'):format(versions[1], versions[2])
loader.about = {package = 'Tarantool', version = globals._TARANTOOL, build = {target = 'Linux'}}

-- Each of these lets a script recurse on the native stack, which LuaJIT does not bound.
local function guarded(recursive)
    return function(...)
        native.check_stack()
        return recursive(...)
    end
end
globals.coroutine.resume = guarded(coroutine.resume)
globals.table.sort = guarded(table.sort)
globals.load, globals.loadstring = guarded(load), guarded(loadstring)

-- An error gains its caller's position at each level, which deep recursion would make take gigabytes.
local MAX_POSITIONED = 4096

local function conclude(is_done, ...)
    if is_done then
        return ...
    end
    error((...), type((...)) == 'string' and #(...) < MAX_POSITIONED and 2 or 0)
end

function globals.coroutine.wrap(body)
    local thread = coroutine.create(body)
    return function(...)
        native.check_stack()
        return conclude(coroutine.resume(thread, ...))
    end
end

function globals.dostring(code, ...)
    return assert(globals.loadstring(code))(...)
end

return loader
