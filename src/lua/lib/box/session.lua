-- box.session.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local triggers = import('triggers')

local session = {id = native.session_id}

local function describe(id)
    return native.session_describe(id or native.session_id())
end

function session.uid() return native.session_user(false)[1] end
function session.user() return native.session_user(false)[2] end
function session.euid() return native.session_user(true)[1] end
function session.effective_user() return native.session_user(true)[2] end

function session.exists(id)
    return describe(id) ~= nil
end

-- A console's fiber has a session in the background, and says in its object what that stands for.
function session.type()
    return native.session_object().type or describe().kind
end

function session.peer(id)
    local own = (id == nil or id == native.session_id()) and native.session_object().peer
    return own or (describe(id) or errors.illegal('session.peer(): session does not exist')).peer
end

function session.su(...)
    local user, work = ...
    if type(user) ~= 'string' and type(user) ~= 'number' then
        errors.illegal('session.su(): bad arguments')
    elseif select('#', ...) > 1 and not triggers.is_callable(work) then
        errors.illegal('expected function as 2 argument')
    end
    return native.su(...)
end

-- Old scripts pass this to `push`, which finds its request by itself.
function session.sync()
    return 0
end

function session.push(value)
    local own = native.session_object().push
    local is_pushed, failure = pcall(own or native.push, value)
    if is_pushed then
        return true
    end
    return nil, failure
end

function session.new(options)
    options = import('box/arguments').options(options, {type = 'string', fd = 'number', user = 'string', storage = 'table'})
    if not native.adopt_session then
        errors.raise(errors.codes.UNSUPPORTED, 'A node without a script', 'box.session.new')
    elseif not options.fd or (options.type or 'binary') ~= 'binary' or options.storage then
        errors.illegal("box.session.new takes fd and user, for a session of the type 'binary'")
    end
    native.adopt_session(options.fd, options.user)
end

-- The runtime numbers the events in this order.
local lists = {}
for number, event in pairs({[0] = 'on_connect', 'on_auth', 'on_disconnect'}) do
    lists[event] = triggers.new(function(has_any) native.watch_sessions(number, has_any) end)
    session[event] = lists[event]:setter()
end

runtime.hook('connected', function() lists.on_connect:run() end)
runtime.hook('authenticated', function(name, is_accepted) lists.on_auth:run(name, is_accepted) end)
runtime.hook('disconnected', function() lists.on_disconnect:run() end)

-- The console runs the triggers of its own connections.
session._triggers = runtime.is_trusted and lists or nil

return setmetatable(session, {
    __index = function(_, key)
        if key == 'storage' then
            local object = native.session_object()
            object.storage = object.storage or {}
            return object.storage
        end
    end,
})
