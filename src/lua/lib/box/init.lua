-- The global box. Until the node has loaded, it has only what needs no data.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local objects = import('box/objects')
local system = import('box/system')
local call = import('box/call')
local cfg = import('box/cfg')
local ctl = import('box/ctl')
local info = import('box/info')
local users = import('box/user')
local watch = import('box/watch')
local space_def, index_def = import('box/space_def'), import('box/index_def')
local func, sequence = import('box/func'), import('box/sequence')

local function refuse_sql()
    errors.raise(errors.codes.UNSUPPORTED, 'lycosa', 'SQL: use the methods of box.space')
end

local function only(module, names)
    local chosen = {}
    for name in names:gmatch('%S+') do
        chosen[name] = module[name]
    end
    return chosen
end

local schema = {
    space = only(space_def, 'create drop rename format alter'),
    index = only(index_def, 'create drop rename alter'),
    func = only(func, 'create drop exists'),
    sequence = only(sequence, 'create drop alter'),
    user = users.user,
    role = users.role,
    create_space = space_def.create,
    space_mt = import('box/space').methods,
    index_mt = import('box/index').methods,
    memtx_index_mt = import('box/index').methods,
    -- A node keeps the schema that it finds, which every member can use.
    upgrade = function() end,
    SYSTEM_ID_MIN = 256, SYSTEM_ID_MAX = 511, SCHEMA_ID = 272, COLLATION_ID = 276, VCOLLATION_ID = 277, SPACE_ID = 280,
    VSPACE_ID = 281, SEQUENCE_ID = 284, SEQUENCE_DATA_ID = 285, VSEQUENCE_ID = 286, INDEX_ID = 288, VINDEX_ID = 289,
    FUNC_ID = 296, VFUNC_ID = 297, USER_ID = 304, VUSER_ID = 305, PRIV_ID = 312, VPRIV_ID = 313, CLUSTER_ID = 320,
    TRUNCATE_ID = 330, SPACE_SEQUENCE_ID = 340, GUEST_ID = 0, ADMIN_ID = 1, PUBLIC_ROLE_ID = 2, SUPER_ROLE_ID = 31,
    SPACE_MAX = 2147483646, INDEX_MAX = 128, FIELD_MAX = 2147483647, NAME_MAX = 65000, REPLICA_MAX = 32,
}
setmetatable(schema.space, {__call = function(_, ...) return space_def.create(...) end})

local function conclude_once(mark, ...)
    -- The work may have made the node read-only.
    pcall(system.schema.delete, system.schema, {mark})
    return ...
end

-- As in Tarantool, work that has begun is never run again. So a second key records that it has not ended.
local function once(name, work, ...)
    if type(name) ~= 'string' or type(work) ~= 'function' then
        errors.illegal('Usage: box.once(key, func, ...)')
    end
    local key, mark = 'once' .. name, 'unfinished once' .. name
    -- A replica waits until the master's work has arrived, or until it can do that itself.
    while not system.schema:get({key}) do
        if ctl.await(function(status) return not status.ro end, 0.05) and not system.schema:get({key}) then
            system.atomically(function()
                system.schema:insert({key})
                system.schema:replace({mark})
            end)
            return conclude_once(mark, work(...))
        end
    end
    if system.schema:get({mark}) and not native.brief_status().ro then
        local advice = 'to run it again, delete the key %q from _schema; to accept it as it is, delete %q'
        native.log(4, ('box.once(%q) has begun and has not ended, and is skipped; ' .. advice):format(name, key, mark))
    end
end

local function snapshot()
    ctl.built_in('box.snapshot')()
    return 'ok'
end

local function refuse_backup()
    errors.raise(errors.codes.UNSUPPORTED, 'lycosa', "box.backup; run 'lycosa backup', which also checks the copy")
end

local box = {
    NULL = runtime.NULL,
    cfg = cfg.first_call,
    ctl = ctl.module,
    error = errors.module,
    tuple = import('box/tuple'),
    index = import('box/index').ITERATORS,
    session = import('box/session'),
    priv = users.privileges,
    info = info.info,
    runtime = info.runtime,
    broadcast = watch.broadcast,
    watch = watch.watch,
    watch_once = watch.watch_once,
    execute = refuse_sql,
    prepare = refuse_sql,
    unprepare = refuse_sql,
    is_in_txn = native.is_in_txn,
    txn_isolation_level = import('box/transaction').txn_isolation_level,
}

local once_loaded = {
    space = objects.spaces, func = objects.functions, sequence = objects.sequences, schema = schema, once = once,
    backup = {start = refuse_backup, stop = refuse_backup},
    snapshot = snapshot, stat = info.stat, slab = info.slab,
    internal = {schema_version = native.schema_version},
}
for name, member in pairs(import('box/transaction')) do
    once_loaded[name] = member
end

local function open()
    for name, member in pairs(once_loaded) do
        box[name] = member
    end
    box.cfg = cfg.values
    setmetatable(box, nil)
    cfg.refresh()
    call.export_procedures()
end
ctl.on_open(open)

runtime.globals.box = setmetatable(box, {
    __index = function(_, name)
        return once_loaded[name] and errors.raise(errors.codes.UNCONFIGURED)
    end,
})

return box
