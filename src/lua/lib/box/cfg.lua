-- box.cfg: starting the node, and changing its options.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local ctl = import('box/ctl')
local fiber = import('fiber')
local log = import('log')
local codes = errors.codes

local LINK_CHECK_SECONDS = 0.1

-- Each old name has its new one, and perhaps a conversion.
local OLD_NAMES = {
    slab_alloc_arena = {'memtx_memory', function(gib) return gib * 2 ^ 30 end},
    slab_alloc_maximal = {'memtx_max_tuple_size'},
    snap_dir = {'memtx_dir'},
    logger = {'log'},
    logger_nonblock = {'log_nonblock'},
    snapshot_count = {'checkpoint_count'},
    snapshot_period = {'checkpoint_interval'},
    replication_source = {'replication'},
    panic_on_snap_error = {'force_recovery', function(panics) return not panics end},
    panic_on_wal_error = {'force_recovery', function(panics) return not panics end},
    election_fencing_enabled = {'election_fencing_mode', function(is_on) return is_on and 'soft' or 'off' end},
}
-- These are for the process, and have effect only if the script has that to itself.
local LOG_OPTIONS = {log = 'log', log_level = 'level', log_format = 'format', log_modules = 'modules'}
local PLACES = {work_dir = true, memtx_dir = true, wal_dir = true, pid_file = true, username = true}
-- Tarantool lets a script set these later too, so that is no error.
local READ_AT_START = {force_recovery = true, wal_cleanup_delay = true}
-- Scripts read these, though the node has no such options.
local SHOWN = {memtx_use_mvcc_engine = false, too_long_threshold = 0.5, background = false, txn_isolation = 'best-effort'}

local cfg = {is_called = false}
local values = {}
-- This has what scripts have set, as they spelled it, and what the node showed for that at the time.
local given, shown_then = {}, {}
local pid_file

local function is_same(left, right)
    if type(left) ~= 'table' or type(right) ~= 'table' then
        return type(left) ~= 'table' and type(right) ~= 'table' and tostring(left) == tostring(right)
    end
    for _, pair in ipairs({{left, right}, {right, left}}) do
        for key, value in pairs(pair[1]) do
            if not is_same(value, pair[2][key]) then
                return false
            end
        end
    end
    return true
end

-- A client may have changed an option too, so the node has the last word.
function cfg.refresh()
    local shown = native.options()
    for name in pairs(values) do
        values[name] = nil
    end
    shown.memtx_dir, shown.wal_dir, shown.vinyl_dir = shown.data_dir, shown.data_dir, shown.data_dir
    for _, layer in ipairs({SHOWN, shown}) do
        for name, value in pairs(layer) do
            values[name] = value
        end
    end
    for name, value in pairs(given) do
        if shown_then[name] == nil or is_same(shown_then[name][1], shown[name]) then
            values[name] = value
        end
    end
    -- Scripts index the list, even if they have given one address.
    if type(values.replication) == 'string' or type(values.replication) == 'number' then
        values.replication = values.replication ~= '' and {tostring(values.replication)} or nil
    end
    values.log_level = log.cfg.level
end

local function remember(options)
    local shown = native.options()
    for name, value in pairs(options) do
        given[name] = nil
        if value ~= nil then
            given[name] = runtime.globals.table.deepcopy(value)
        end
        shown_then[name] = native.option_kind(name) and not LOG_OPTIONS[name] and {shown[name]} or nil
    end
    cfg.refresh()
end

local function is_known(name)
    return type(name) == 'string' and (PLACES[name] or LOG_OPTIONS[name] or native.option_kind(name) or native.inapplicable(name))
end

local function renamed(options)
    local all = {}
    for name, value in pairs(options == nil and {} or import('box/arguments').check(options, 'cfg', 'table')) do
        local new = OLD_NAMES[name] or {name}
        if not is_known(new[1]) then
            errors.raise(codes.CFG, name, 'unexpected option')
        end
        if new[2] then
            value = new[2](value)
        end
        -- Tarantool takes a share of a gibibyte as it comes.
        local is_size = type(value) == 'number' and (new[1]:find('memory$') or new[1]:find('size$'))
        all[new[1]] = is_size and math.floor(value) or value
    end
    return all
end

local function report(ignored, reason)
    if #ignored > 0 then
        table.sort(ignored)
        log.info('box.cfg has %s, which %s', table.concat(ignored, ', '), reason)
    end
end

-- Sorts the options into the node's and the log's.
local function split(options)
    local own, for_log, ignored = setmetatable({}, runtime.map_mt), {}, {}
    for name, value in pairs(options) do
        if LOG_OPTIONS[name] then
            for_log[LOG_OPTIONS[name]] = value ~= nil and value or nil
        elseif native.option_kind(name) then
            own[name] = value
        elseif not PLACES[name] and not is_same(given[name], value) then
            table.insert(ignored, name)
        end
    end
    return own, for_log, ignored
end

local function prepare_process(options)
    if options.username ~= nil and options.username ~= 'root' and native.is_root() then
        errors.raise(codes.CFG, 'username', 'lycosa does not change its user; start it as that user')
    end
    if options.work_dir ~= nil then
        local _, _, problem = native.change_directory(options.work_dir)
        if problem then
            errors.raise(codes.CFG, 'work_dir', ('cannot enter %s: %s'):format(options.work_dir, problem))
        end
    end
    local directory = options.data_dir or options.memtx_dir or '.'
    local stray = native.xlogs_elsewhere(options.wal_dir or '.', directory)
    if stray and stray > 0 and not options.data_dir then
        local advice = ('move the xlogs into %s, and make that wal_dir too'):format(directory)
        errors.raise(codes.CFG, 'wal_dir', 'lycosa keeps its xlogs beside its snapshots; ' .. advice)
    end
    return directory, stray and options.wal_dir
end

local function write_pid_file(path)
    local file = io.open(path, 'w') or errors.raise(codes.CFG, 'pid_file', 'cannot write ' .. path)
    file:write(native.pid())
    file:close()
    pid_file = native.absolute_path(path)
end

function cfg.remove_pid_file()
    if pid_file then
        os.remove(pid_file)
    end
end

local function has_link(status, other_status)
    local info = runtime.globals.box.info()
    local links = info.replication_unidentified or {}
    for _, member in pairs(info.replication) do
        links[#links + 1] = member.upstream
    end
    for _, link in ipairs(links) do
        if link.status == status or link.status == other_status then
            return true
        end
    end
    return false
end

-- A script writes right after box.cfg, so that waits for the peers as Tarantool's does. A link that has stopped waits
-- for an operator, who may need the rest of the script.
local function await_peers()
    local connected_by = fiber.clock() + (values.replication_connect_timeout or 0)
    local synced_by = connected_by + (values.replication_sync_timeout or 0)
    while not ctl.await(function(status) return status.status ~= 'orphan' end, LINK_CHECK_SECONDS) do
        if has_link('stopped', 'diverged') or fiber.clock() >= (has_link('sync', 'loading') and synced_by or connected_by) then
            return
        end
    end
end

-- TT_LISTEN and its kin give what the first box.cfg leaves out.
local function add_variables(options)
    for variable, text in pairs(runtime.globals.os.environ()) do
        local name = variable:match('^TT_(.+)$') and variable:sub(#'TT_' + 1):lower()
        if is_known(name) and type(options[name]) == 'nil' and text ~= '' then
            options[name] = text == 'true' or text ~= 'false' and (tonumber(text) or text)
        end
    end
end

local function start(options)
    add_variables(options)
    local own, for_log, ignored = split(options)
    local unused
    own.data_dir, unused = prepare_process(options)
    log._configure(for_log)
    report(ignored, 'lycosa has no use for')
    if unused then
        log.warn('the xlogs go to %s, beside the snapshots, and not to wal_dir', own.data_dir)
    end
    native.start_node(native.encode(own))
    cfg.is_called = true
    if options.pid_file ~= nil then
        write_pid_file(options.pid_file)
    end
    ctl.await(function(status) return status and rawget(runtime.globals.box, 'space') end)
    remember(options)
    await_peers()
end

local function change(options)
    local own, for_log, ignored = split(options)
    local is_command, overruled = runtime.is_trusted and native.is_command(), {}
    for name, value in pairs(options) do
        local kind = native.option_kind(name)
        local is_fixed = PLACES[name] or kind and not kind.is_live and not LOG_OPTIONS[name]
        is_fixed = is_fixed and not (name == 'listen' and runtime.is_trusted and (is_command or not kind.is_given))
        local strict_type = name:find('_mode$') and 'string' or type(values[name]) == 'boolean' and 'boolean'
        if strict_type and type(value) ~= strict_type and value ~= nil then
            errors.raise(codes.CFG, name, 'should be of type ' .. strict_type)
        elseif is_same(value, values[name]) or value == nil and values[name] == nil then
            own[name] = nil
        elseif READ_AT_START[name] and runtime.is_trusted then
            own[name], options[name] = nil, nil
            report({name}, 'lycosa reads only at its start')
        elseif is_fixed and is_command or (is_fixed or LOG_OPTIONS[name]) and not runtime.is_trusted then
            errors.raise(codes.RELOAD_CFG, name)
        elseif is_fixed or LOG_OPTIONS[name] and not is_command then
            own[name], options[name] = nil, nil
            table.insert(overruled, name)
        end
    end
    log._configure(is_command and for_log or {})
    report(ignored, 'lycosa has no use for')
    report(overruled, "the node's own options overrule; the data is in " .. values.data_dir)
    if type(own.listen) ~= 'nil' then
        native.listen(native.encode({listen = own.listen}))
        -- The answer comes once the node has taken the change in.
        native.status()
        own.listen = nil
    end
    if own.replication then
        ctl.built_in('box.cfg')(own)
    elseif next(own) then
        ctl.unobserved(ctl.built_in('box.cfg'), own)
    end
    remember(options)
    -- A script that has set a quorum means it for each of its lists. So does any script for a peer that it cannot follow.
    local has_quorum = runtime.is_trusted and own.replication and (given.replication_connect_quorum or has_link('stopped', 'diverged'))
    if has_quorum then
        native.await_quorum()
    end
    if has_quorum or not cfg.is_called then
        cfg.is_called = true
        await_peers()
    end
end

cfg.values = setmetatable(values, {__call = function(_, options) change(renamed(options)) end})

-- This is box.cfg until the node has loaded.
function cfg.first_call(options)
    if cfg.is_called then
        ctl.await(function(status) return status and rawget(runtime.globals.box, 'space') end)
        return change(renamed(options))
    end
    start(renamed(options))
end

return cfg
