-- The module net.box: the connections and streams that a script holds.

local native, import = ...
local errors = import('box/error')
local arguments = import('box/arguments')
local triggers = import('triggers')
local host = import('host')
local spaces = import('net_box/spaces')
local transports = import('net_box/transport')
local watchers = import('net_box/watchers')
local wire = import('net_box/wire')
local kind, key = wire.kind, wire.key

local CONNECT_OPTIONS = {
    user = 'string', password = 'string', wait_connected = 'number, boolean', reconnect_after = 'number', call_16 = 'boolean',
    connect_timeout = 'number', fetch_schema = 'boolean', auth_type = 'string', required_protocol_version = 'number',
    required_protocol_features = 'table',
}
local REQUEST_OPTIONS = {
    timeout = 'number', is_async = 'boolean', return_raw = 'boolean', on_push = 'function', on_push_ctx = 'any', buffer = 'any',
    skip_header = 'boolean', iterator = 'any', limit = 'any', offset = 'any', after = 'any', fetch_pos = 'boolean',
}
local ISOLATIONS = {default = 0, ['read-committed'] = 1, ['read-confirmed'] = 2, ['best-effort'] = 3, linearizable = 4}
local ACTIVE, NO_OPTIONS = {active = true}, {}
-- A request gives up its wait for the schema in any of these.
local SETTLED = {active = true, error_reconnect = true, graceful_shutdown = true}

-- A stream has the methods and the fields of its connection, and these beside them.
local Remote, Stream = {}, {}

local function check(self, method)
    if type(self) ~= 'table' or not self._transport then
        wire.error(errors.codes.PROC_LUA, ('Use remote:%s(...) instead of remote.%s(...):'):format(method, method)):raise()
    end
end

local function await(request, deadline, options)
    local seen = 0
    repeat
        if not request:_await(deadline, seen) then
            request:discard()
            host.timed_out():raise()
        end
        while request._pushes and seen < #request._pushes do
            seen = seen + 1
            if options.on_push then
                options.on_push(options.on_push_ctx, request._pushes[seen])
            end
        end
    until request:is_ready()
end

-- Gives what `decode` makes of the reply, or a future of that.
function Remote:_request(request_kind, body, options, decode)
    options = options == nil and NO_OPTIONS or arguments.options(options, REQUEST_OPTIONS)
    local transport, deadline = self._transport, host.deadline(options.timeout)
    if options.buffer then
        errors.raise(errors.codes.UNSUPPORTED, 'net.box', 'the option buffer; use return_raw')
    elseif options.is_async and (options.on_push or options.on_push_ctx) then
        error('To handle pushes in an async request use future:pairs()', 0)
    elseif not options.is_async and transport:is_worker() then
        error('Synchronous requests are not allowed in net.box trigger', 0)
    elseif not options.is_async and transport.state ~= 'graceful_shutdown' then
        transport:wait_state(ACTIVE, deadline)
    end
    if not transport:is_accepting() then
        transport:refusal():raise()
    end
    local request = transport:send(request_kind, body, decode, self.stream_id, self)
    if options.is_async then
        return request
    end
    await(request, deadline, options)
    -- The caller then finds the spaces that its request has made.
    if transport.state == 'fetch_schema' then
        transport:wait_state(SETTLED, deadline)
    end
    return request._failure and request._failure:raise() or request._result
end

local function nothing() end
local function raw(body) return body:raw() end
local function values(body) return body:values() end

for method, form in pairs({call = {kind.CALL, key.FUNCTION_NAME, 'func_name'}, eval = {kind.EVAL, key.EXPRESSION, 'expression'}}) do
    local request_kind, subject_key, noun = unpack(form)
    Remote[method] = function(self, subject, given, options)
        check(self, method)
        if given ~= nil and type(given) ~= 'table' and native.kind_of(given) ~= 'tuple' and native.kind_of(given) ~= 'object' then
            local usage = 'Use remote:%s(%s, {arg1, arg2, ...}, opts) instead of remote:%s(%s, arg1, arg2, ...)'
            error(usage:format(method, noun, method, noun), 2)
        end
        local body = {[subject_key] = tostring(subject), [key.TUPLE] = given == nil and {} or given}
        local is_table = type(options) == 'table'
        local result = self:_request(request_kind, body, options, is_table and options.return_raw and raw or values)
        if is_table and (options.is_async or options.return_raw) then
            return result
        end
        return unpack(result)
    end
end

function Remote:ping(options)
    check(self, 'ping')
    if options and options.is_async then
        error("conn:ping() doesn't support `is_async` argument", 2)
    end
    local is_answered = pcall(self._request, self, kind.PING, {}, options, nothing)
    native.test_cancel()
    return is_answered
end

function Remote:reload_schema(options)
    check(self, 'reload_schema')
    self:_request(kind.PING, {}, options, nothing)
end

function Remote:is_connected()
    check(self, 'is_connected')
    return self._transport:is_accepting()
end

function Remote:wait_connected(timeout)
    check(self, 'wait_connected')
    return self._transport:wait_state(ACTIVE, host.deadline(timeout))
end

-- It takes a state, or a set or a list of them.
function Remote:wait_state(states, timeout)
    check(self, 'wait_state')
    local wanted = {}
    for name, value in pairs(type(states) == 'table' and states or {states}) do
        wanted[type(name) == 'number' and value or name] = value and true
    end
    return self._transport:wait_state(wanted, host.deadline(timeout))
end

function Remote:close()
    check(self, 'close')
    self._transport:close()
    -- Where a fiber cannot yield, the socket is closed a moment later.
    pcall(self._transport.await_end, self._transport)
end

function Remote:watch(name, callback)
    check(self, 'watch')
    if type(name) ~= 'string' or not triggers.is_callable(callback) then
        wire.error(errors.codes.PROC_LUA, type(name) ~= 'string' and 'key must be a string' or 'func must be a function'):raise()
    end
    return self._watchers:add(name, callback)
end

function Remote:watch_once(name, options)
    check(self, 'watch_once')
    return self:_request(kind.WATCH_ONCE, {[key.EVENT_KEY] = name}, options, function(body) return body:values()[1] end)
end

for _, event in ipairs({'on_connect', 'on_disconnect', 'on_schema_reload', 'on_shutdown'}) do
    Remote[event] = function(self, ...)
        check(self, event)
        return self._triggers[event]:set(...)
    end
end

-- The transport calls the next four.
function Remote:_on_peer(peer)
    self.protocol, self.peer_uuid, self.peer_version_id = 'Binary', peer.uuid, peer.version_id
    self.peer_protocol_version, self.peer_protocol_features = peer.protocol_version, peer.features
end

function Remote:_on_state(state, problem)
    self.state, self.error = state, problem
    if state == 'active' and not self._is_up then
        self._is_up = true
        self._watchers:set_live(self.peer_protocol_features.watchers)
        self._triggers.on_connect:run(self)
    elseif problem and self._is_up then
        self._is_up = false
        self._watchers:set_live(false)
        self._triggers.on_disconnect:run(self)
    end
end

function Remote:_on_schema(schema, version)
    self._schema, self.schema_version, self.space = schema, version, spaces.build(self, schema)
    self._triggers.on_schema_reload:run(self)
end

function Remote:_on_event(name, value)
    self._watchers:take_event(name, value)
end

local function serialize(self)
    local shown = {stream_id = self.stream_id}
    for name, value in pairs(self._connection or self) do
        if name ~= 'space' and name ~= 'opts' and not tostring(name):find('^_') then
            shown[name] = value
        end
    end
    return shown
end

local function finish_with(stream, request_kind, body, options)
    local future = stream:_request(request_kind, body, options, nothing)
    if future then
        return future
    end
end

-- Splits the options of a transaction from those of its request.
local function transaction_body(given)
    local body, rest = {}, {}
    for name, value in pairs(given or {}) do
        if name == 'txn_isolation' then
            body[key.ISOLATION] = tonumber(value) or ISOLATIONS[tostring(value):lower():gsub('_', '-')]
                or errors.illegal('txn_isolation must be one of box.txn_isolation_level (keys or values)')
        elseif name == 'is_sync' then
            body[key.IS_SYNC] = value
        else
            rest[name] = value
        end
    end
    return body, rest
end

function Stream:begin(given, options)
    local body, rest = transaction_body(given)
    if rest.timeout ~= nil and (type(rest.timeout) ~= 'number' or rest.timeout <= 0) then
        errors.illegal('timeout must be a number greater than 0')
    end
    body[key.TIMEOUT], rest.timeout = rest.timeout and import('ffi').new('double', rest.timeout), nil
    return finish_with(self, kind.BEGIN, body, options or rest)
end

function Stream:commit(given, options)
    local body, rest = transaction_body(given)
    return finish_with(self, kind.COMMIT, body, options or rest)
end

function Stream:rollback(options)
    return finish_with(self, kind.ROLLBACK, {}, options)
end

function Stream.new_stream()
    wire.error(errors.codes.PROC_LUA, 'Unsupported for stream'):raise()
end

local stream_mt = {__serialize = serialize}

function stream_mt.__index(self, name)
    local connection = rawget(self, '_connection')
    if name ~= 'space' then
        return Stream[name] or connection[name]
    elseif rawget(self, '_built_from') ~= connection._schema then
        self._built_from, self._spaces = connection._schema, spaces.build(self, connection._schema)
    end
    return rawget(self, '_spaces')
end

function Remote:new_stream()
    check(self, 'new_stream')
    self._last_stream_id = self._last_stream_id + 1
    return setmetatable({_connection = self, stream_id = self._last_stream_id}, stream_mt)
end

local remote_mt = {__index = Remote, __serialize = serialize}

-- A server that stops waits for the connections that watch this key.
local function watch_shutdown(self)
    self._watchers:add('box.shutdown', function(_, is_stopping)
        if is_stopping then
            local is_done, failure = pcall(self._triggers.on_shutdown.run, self._triggers.on_shutdown, self)
            self._transport:drain()
            assert(is_done, failure)
        end
    end)
end

local function connect(address, port, options)
    if address == nil then
        wire.error(errors.codes.PROC_LUA, 'usage: connect(uri[, opts] | host, port[, opts])'):raise()
    elseif type(port) == 'table' or port == nil then
        address, options = host.address_text(address), port or options
    else
        address = (tostring(address):find('^[%x:]*:[%x:]*$') and '[%s]:%s' or '%s:%s'):format(address, port)
    end
    options = arguments.options(options, CONNECT_OPTIONS)
    local is_valid, place = pcall(native.split_address, address)
    if not is_valid then
        errors.illegal('Incorrect URI: expected host:service or /unix.socket')
    elseif options.call_16 or (options.auth_type or 'chap-sha1') ~= 'chap-sha1' then
        errors.raise(errors.codes.UNSUPPORTED, 'net.box', options.call_16 and 'call_16' or options.auth_type)
    end
    local destination = {address = address, user = options.user, password = options.password}
    options.password = nil
    local self = setmetatable({host = place[1], port = place[2], opts = options, state = 'initial', _last_stream_id = 0}, remote_mt)
    self._transport = transports.start(self, destination, (place[1] and place[1] .. ':' or '') .. place[2], options)
    self._guard = host.guard(self._transport.close, self._transport)
    self._watchers = watchers.new(self._transport)
    self._triggers = {
        on_connect = triggers.new(), on_disconnect = triggers.new(), on_schema_reload = triggers.new(), on_shutdown = triggers.new(),
    }
    watch_shutdown(self)
    if options.wait_connected ~= false then
        self:wait_connected(tonumber(options.wait_connected))
    end
    return self
end

local net_box = {self = import('net_box/itself')}

-- Old code calls it with a colon.
function net_box.connect(first, ...)
    if first == net_box then
        return connect(...)
    end
    return connect(first, ...)
end
net_box.new = net_box.connect

return net_box
