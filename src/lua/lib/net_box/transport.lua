-- The fiber that keeps one connection up: it connects, logs in, loads the schema, and hands out the replies.
--
-- It refers to the script's object only weakly, so that a connection which is dropped is collected and closed.

local native, import = ...
local errors = import('box/error')
local fiber = import('fiber')
local host = import('host')
local future = import('net_box/future')
local wire = import('net_box/wire')
local kind, key = wire.kind, wire.key

local DEFAULT_CONNECT_TIMEOUT = 10
local PROTOCOL_VERSION = 7
-- These are numbers in `wire.FEATURES`.
local OWN_FEATURES = {0, 1, 2, 3, 4, 6, 8}
-- Older servers do not know the request ID.
local FIRST_WITH_ID = 0x020a00
local VIEWS = {spaces = 281, indexes = 289, collations = 277}
-- The AUTH request comes encoded, with this.
local LOGIN_SYNC = 0
local ACCEPTING, FINAL = {active = true, fetch_schema = true}, {error = true, closed = true}

local Transport = {}
Transport.__index = Transport

-- Calls a method of the script's object. Its failure is a trigger's, and must not end the connection.
function Transport:tell(method, ...)
    local owner = self.weak.owner
    if owner then
        local is_done, failure = pcall(owner[method], owner, ...)
        if not is_done then
            native.log(2, ('a net.box trigger has failed: %s'):format(failure))
        end
    end
end

function Transport:set_state(state, problem)
    if FINAL[self.state] then
        return
    end
    self.state, self.problem = state, problem
    for _, request in pairs(problem and self.requests or {}) do
        request:_finish(nil, self:refusal())
    end
    self.changed:broadcast()
    self:tell('_on_state', state, problem)
end

function Transport:refusal()
    return wire.error(errors.codes.NO_CONNECTION, self.problem or ('Connection is not established, state is "%s"'):format(self.state))
end

function Transport:is_worker()
    return self.worker_id == native.fiber_id()
end

function Transport:is_accepting()
    return ACCEPTING[self.state] == true
end

-- `wanted` is a set of states.
function Transport:wait_state(wanted, deadline)
    while not wanted[self.state] and not FINAL[self.state] and host.remaining(deadline) ~= 0 and not self:is_worker() do
        self.changed:wait(host.remaining(deadline))
    end
    return wanted[self.state] == true
end

-- This is for a request that gets no reply.
function Transport:post(request_kind, body)
    native.remote_queue(self.stream, wire.encode(request_kind, nil, nil, body))
end

function Transport:expect(sync, decode, owner)
    local request = future.new(self, sync, decode, owner)
    self.requests[sync] = request
    return request
end

function Transport:send(request_kind, body, decode, stream_id, owner)
    self.last_sync = self.last_sync + 1
    local sync = self.last_sync
    native.remote_queue(self.stream, wire.encode(request_kind, sync, stream_id, body))
    return self:expect(sync, decode, owner)
end

function Transport:dispatch(frame)
    local header, body = wire.decode(frame)
    if header[key.KIND] == kind.EVENT then
        return self:tell('_on_event', body:get(key.EVENT_KEY), body:get(key.EVENT_DATA))
    end
    self.seen_version = header[key.SCHEMA_VERSION] or self.seen_version
    local request = self.requests[header[key.SYNC]]
    if request then
        local is_taken, failure = pcall(request._take_reply, request, header[key.KIND], body)
        if not is_taken then
            request:_finish(nil, errors.of(failure))
        end
    end
end

-- This and what follows run in the worker, and raise whatever ends the connection.
function Transport:take_replies(timeout)
    local frames, _, problem = native.remote_exchange(self.stream, timeout)
    for _, frame in ipairs(frames or error(problem or 'Connection closed', 0)) do
        self:dispatch(frame)
    end
end

function Transport:await(request, timeout)
    while not request:is_ready() do
        self:take_replies(timeout)
    end
    return request._failure and error(request._failure, 0) or request._result
end

local function whole(body)
    return body
end

function Transport:identify(greeted, timeout)
    local major, minor, patch = greeted.version:match('(%d+)%.(%d+)%.(%d+)')
    local peer = {uuid = greeted.uuid, version_id = major * 0x10000 + minor * 0x100 + patch, protocol_version = 0, features = {}}
    for _, name in pairs(wire.FEATURES) do
        peer.features[name] = false
    end
    if peer.version_id >= FIRST_WITH_ID then
        local body = self:await(self:send(kind.ID, {[key.VERSION] = PROTOCOL_VERSION, [key.FEATURES] = OWN_FEATURES}, whole), timeout)
        peer.protocol_version = body:get(key.VERSION)
        for _, number in ipairs(body:get(key.FEATURES)) do
            if wire.FEATURES[number] then
                peer.features[wire.FEATURES[number]] = true
            end
        end
    end
    local required = self.options.required_protocol_version
    if required and peer.protocol_version < required then
        error(('Protocol version (%d) < required (%d)'):format(peer.protocol_version, required), 0)
    end
    for _, name in ipairs(self.options.required_protocol_features or {}) do
        if not peer.features[name] then
            error('Missing required protocol features: ' .. name, 0)
        end
    end
    self:tell('_on_peer', peer)
end

function Transport:load_schema()
    self:set_state('fetch_schema')
    local function rows_and_version(body)
        return {rows = body:values(), version = self.seen_version}
    end
    local schema, versions
    repeat
        local requests = {}
        schema, versions = {}, {}
        for name, id in pairs(VIEWS) do
            requests[name] = self:send(kind.SELECT, {[key.SPACE_ID] = id, [key.LIMIT] = 0xffffffff, [key.KEY] = {}}, rows_and_version)
        end
        for name, request in pairs(requests) do
            local reply = self:await(request)
            schema[name] = reply.rows
            table.insert(versions, reply.version or 0)
        end
    until math.min(unpack(versions)) == math.max(unpack(versions))
    self.loaded_version = versions[1]
    self:tell('_on_schema', schema, self.loaded_version)
end

function Transport:has_old_schema()
    return self.options.fetch_schema ~= false and (self.seen_version or 0) ~= self.loaded_version
end

function Transport:serve()
    local timeout = self.options.connect_timeout or DEFAULT_CONNECT_TIMEOUT
    local greeted, _, problem = native.remote_connect(self.destination, timeout)
    if not greeted then
        error(('connect to %s: %s'):format(self.label, problem), 0)
    end
    self.stream, self.loaded_version, self.is_draining = greeted.id, nil, false
    self:identify(greeted, timeout)
    if greeted.login then
        self:set_state('auth')
        native.remote_queue(self.stream, greeted.login)
        self:await(self:expect(LOGIN_SYNC, whole), timeout)
    end
    while not (self.is_draining and next(self.requests) == nil) do
        if self:has_old_schema() and not self.is_draining then
            self:load_schema()
        elseif self.state ~= 'active' and not self.is_draining and not FINAL[self.state] then
            self:set_state('active')
        else
            self:take_replies()
        end
    end
    error('Peer closed', 0)
end

function Transport:run()
    self.worker_id = native.fiber_id()
    fiber.name(self.label .. ' (net.box)', {truncate = true})
    while not FINAL[self.state] do
        local _, failure = pcall(self.serve, self)
        if self.stream then
            native.remote_release(self.stream)
            self.stream = nil
        end
        local pause = pcall(native.test_cancel) and self.options.reconnect_after or 0
        self:set_state(pause > 0 and 'error_reconnect' or 'error', tostring(failure))
        if not FINAL[self.state] then
            pcall(native.park, pause)
        end
    end
    self.worker_id = nil
    self.changed:broadcast()
end

-- The server is stopping, and waits for the connection to close once it has its replies.
function Transport:drain()
    if self:is_accepting() then
        -- Its reply makes the worker look again.
        self:send(kind.PING, {}, whole)
        self.is_draining = true
        self:set_state('graceful_shutdown')
    end
end

-- What has been queued is still sent. It does not yield, since a finalizer calls it.
function Transport:close()
    if self.stream then
        native.remote_finish(self.stream)
    elseif self.worker_id then
        native.cancel(self.worker_id)
    end
    self:set_state('closed', 'Connection closed')
end

function Transport:await_end()
    while self.worker_id and not self:is_worker() do
        self.changed:wait()
    end
end

-- `label` is the address without its login.
local function start(owner, destination, label, options)
    local self = setmetatable({
        weak = setmetatable({owner = owner}, {__mode = 'v'}), destination = destination, label = label, options = options,
        state = 'initial', changed = fiber.cond(), last_sync = LOGIN_SYNC,
        -- Nobody is left to read the reply to a request that has been collected.
        requests = setmetatable({}, {__mode = 'v'}),
    }, Transport)
    fiber.new(self.run, self)
    return self
end

return {start = start}
