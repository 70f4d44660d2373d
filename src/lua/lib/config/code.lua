-- Running the application and the roles that Tarantool 3's file names, at the start and after each reload.

local native, import = ...
local runtime = import('runtime')
local fiber = import('fiber')
local globals = runtime.globals

local code = {}
-- A node that names no code has nothing to wait for.
local status, alert = 'ready', nil
-- This is the reading of the file that was last applied. A node without code has none.
local applied
-- Each has its name and its module, in the order in which they were applied.
local running = {}
local is_busy, turn = false, fiber.cond()

local function get(path)
    return import('config'):get(path)
end

local function step(verb, role, work, ...)
    local is_done, failure = pcall(work, ...)
    if not is_done then
        error(('Error %s role %s: %s'):format(verb, role.name, failure), 0)
    end
end

-- Gives the roles with each after those that it depends on.
local function load_roles(names)
    local wanted, ordered, states = {}, {}, {}
    local function add(name, dependent)
        if not wanted[name] then
            error(('Role %q requires role %q, but the latter is not in the list of roles of the instance'):format(dependent, name), 0)
        elseif states[name] == 'open' then
            error(('Circular dependency: roles %q and %q depend on each other'):format(dependent, name), 0)
        elseif not states[name] then
            local module = globals.require(name)
            for _, method in ipairs({'validate', 'apply', 'stop'}) do
                if type(module) ~= 'table' or type(module[method]) ~= 'function' then
                    error(('Role %s does not contain function %s'):format(name, method), 0)
                end
            end
            states[name] = 'open'
            for _, needed in ipairs(module.dependencies or {}) do
                add(needed, name)
            end
            states[name] = 'done'
            table.insert(ordered, {name = name, module = module})
        end
    end
    for _, name in ipairs(names) do
        wanted[name] = true
    end
    for _, name in ipairs(names) do
        add(name)
    end
    return ordered, wanted
end

local function tell_roles(event, value)
    for _, role in ipairs(running) do
        local is_done, failure = pcall(role.module.on_event or function() end, import('config'), event, value)
        if not is_done then
            native.log(2, ('the on_event of the role %s has failed: %s'):format(role.name, failure))
        end
    end
end

local function apply_roles()
    local roles, wanted = load_roles(get('roles') or {})
    for _, role in ipairs(roles) do
        role.cfg = get({'roles_cfg', role.name})
        step('validating', role, role.module.validate, role.cfg)
    end
    for position = #running, 1, -1 do
        if not wanted[running[position].name] then
            local role = table.remove(running, position)
            step('stopping', role, role.module.stop)
        end
    end
    running = roles
    for _, role in ipairs(roles) do
        step('applying', role, role.module.apply, role.cfg)
    end
    tell_roles('config.apply', globals.box.watch_once('box.status'))
end

local function apply()
    if get('fiber.slice.err') then
        fiber.set_max_slice(get('fiber.slice.err'))
    end
    apply_roles()
    local file, module = get('app.file'), get('app.module')
    if file then
        assert(loadfile(file))(file)
    elseif module then
        globals.require(module)
    end
end

-- Applies the newest reading of the file, unless another fiber has.
local function catch_up()
    while is_busy do
        turn:wait()
    end
    if applied and applied ~= native.cluster_serial() then
        is_busy, applied, status = true, native.cluster_serial(), 'reload_in_progress'
        -- In a fiber of its own, so that running out of time ends only that.
        local worker = fiber.new(apply)
        worker:set_joinable(true)
        local is_done, failure = worker:join()
        is_busy, status = false, is_done and 'ready' or 'check_errors'
        alert = not is_done and {type = 'error', message = tostring(failure)} or nil
        turn:broadcast()
        if alert then
            native.log(2, 'the options are reloaded, but the roles or the application have failed: ' .. alert.message)
        end
    end
end

function code.status()
    return status, alert
end

function code.reload(read_again)
    if status == 'startup_in_progress' or status == 'reload_in_progress' then
        error('config:reload(): instance configuration is already in progress', 0)
    end
    read_again()
    catch_up()
    if alert then
        error(alert.message, 0)
    end
end

local function open_console()
    if get('console.enabled') then
        local path = get('console.socket')
        import('console').listen('unix/:' .. (path:find('^[/.]') and '' or './') .. path)
    end
end

-- Tarantool runs the code once it has caught up with its peers, and a new replica set has its leader by then.
local function is_settled(brief)
    local election = globals.box.watch_once('box.election')
    local is_led = globals.box.cfg.election_mode == 'off' or election.leader ~= 0 and election.role ~= 'leader'
    return brief.status ~= 'orphan' and (is_led or not brief.ro)
end

function code.start()
    local ctl = import('box/ctl')
    is_busy, applied, status = true, native.cluster_serial(), 'startup_in_progress'
    open_console()
    ctl.await(is_settled, globals.box.cfg.replication_connect_timeout)
    apply()
    is_busy, status = false, 'ready'
    turn:broadcast()
    local is_first = true
    globals.box.watch('box.status', function(event, value)
        if not is_first then
            tell_roles(event, value)
        end
        is_first = false
    end)
    fiber.new(function()
        fiber.name('config')
        while ctl.await(function() return applied ~= native.cluster_serial() end) do
            catch_up()
        end
    end)
end

return code
