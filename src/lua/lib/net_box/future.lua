-- A request that has been sent. A script sees one when it asks for is_async.

local _, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local fiber = import('fiber')
local host = import('host')
local wire = import('net_box/wire')

local Future = {}
local future_mt = {__index = Future, __tostring = function() return 'net.box.request' end}

-- A script may keep its own fields in one.
function future_mt.__serialize(self)
    local own = {}
    for name, value in pairs(self) do
        if not tostring(name):find('^_') then
            own[name] = value
        end
    end
    return own
end

-- `decode` makes the result of a reply's body. `owner` is kept alive for as long as the request is.
local function new(transport, sync, decode, owner)
    return setmetatable({_transport = transport, _sync = sync, _decode = decode, _owner = owner, _changed = fiber.cond()}, future_mt)
end

function Future:_finish(result, failure)
    self._transport.requests[self._sync] = nil
    self._is_ready, self._result, self._failure = true, result, failure
    self._changed:broadcast()
end

function Future:_take_reply(kind, body)
    if kind == wire.kind.CHUNK then
        self._pushes = self._pushes or {}
        table.insert(self._pushes, body:values()[1])
        self._changed:broadcast()
    elseif kind >= wire.kind.ERROR then
        self:_finish(nil, body:error(kind))
    else
        self:_finish(self._decode(body))
    end
end

-- Waits for the result, or for more pushes than `seen`. Gives false if the time is up first.
function Future:_await(deadline, seen)
    while not self._is_ready and not (seen and self._pushes and #self._pushes > seen) do
        if self._transport:is_worker() then
            error('Synchronous requests are not allowed in net.box trigger', 0)
        elseif host.remaining(deadline) == 0 then
            return false
        end
        self._changed:wait(host.remaining(deadline))
    end
    return true
end

function Future:is_ready()
    return self._is_ready == true
end

function Future:result()
    if not self._is_ready then
        return nil, wire.error(errors.codes.PROC_LUA, 'Response is not ready')
    elseif self._failure then
        return nil, self._failure
    end
    return self._result
end

local function deadline_of(timeout, method)
    if timeout ~= nil and (type(timeout) ~= 'number' or timeout < 0) then
        error(('Usage: future:%s(timeout)'):format(method), 0)
    end
    return host.deadline(timeout)
end

function Future:wait_result(timeout)
    if not self:_await(deadline_of(timeout, 'wait_result')) then
        return nil, host.timed_out()
    end
    return self:result()
end

function Future:discard()
    if not self._is_ready then
        self:_finish(nil, wire.error(errors.codes.PROC_LUA, 'Response is discarded'))
    end
end

-- Gives each push, and then the result. A failure comes under the key box.NULL, and is the last.
function Future:pairs(timeout)
    deadline_of(timeout, 'pairs')
    local seen, is_over = 0, false
    return function()
        if is_over then
            return nil
        end
        local is_in_time = self:_await(host.deadline(timeout), seen)
        seen = seen + 1
        if self._pushes and seen <= #self._pushes then
            return seen, self._pushes[seen]
        end
        is_over = true
        if not is_in_time or self._failure then
            return runtime.NULL, self._failure or host.timed_out()
        end
        return seen, self._result
    end
end

return {new = new}
