-- The module fiber. A fiber's object has its id as its first item.

local native, import = ...
local runtime = import('runtime')
local errors = import('box/error')
local channels = import('channel')
local clock = native.clock

local MAX_NAME = 255

local fiber = {cond = channels.cond, channel = channels.channel, id = native.fiber_id, testcancel = native.test_cancel}
local Fiber = {}
local fiber_mt = {}
-- A joinable fiber that has ended is not dead until it is joined. This has those, by their ids.
local unjoined = setmetatable({}, {__mode = 'v'})

function fiber_mt.__index(self, key)
    if key ~= 'storage' then
        return Fiber[key]
    elseif self._is_dead then
        errors.illegal('the fiber is dead')
    end
    self.storage = {}
    return self.storage
end

function fiber_mt.__tostring(self)
    return ('fiber: %d%s'):format(self[1], self._is_dead and ' (dead)' or '')
end

function fiber_mt.__serialize(self)
    return {id = self[1], status = self:status(), name = not self._is_dead and self:name() or nil}
end

local function pack(...)
    return {n = select('#', ...), ...}
end

runtime.hook('fiber_object', function(id)
    return setmetatable({id}, fiber_mt)
end)

runtime.hook('fiber_main', function(self)
    local call = self._call
    self._call = nil
    self._results = pack(call[1](unpack(call, 2, call.n)))
end)

local function bury(self)
    self._is_dead, self.storage, self._results, self._failure = true, nil, nil, nil
    unjoined[self[1]] = nil
end

runtime.hook('fiber_ended', function(self)
    self._has_ended = true
    if self._is_joinable then
        unjoined[self[1]] = self
    else
        bury(self)
    end
    if self._ending then
        self._ending:broadcast()
    end
end)

function fiber.self()
    return native.fiber_find(native.fiber_id())
end

function fiber.find(id)
    id = tonumber(id) or errors.illegal('Usage: fiber.find(id)')
    return id > 0 and native.fiber_find(id) or unjoined[id]
end

local function object_of(subject)
    if subject == nil then
        return fiber.self()
    end
    return getmetatable(subject) == fiber_mt and subject or fiber.find(subject) or errors.illegal('the fiber is dead')
end

local function living(subject)
    local self = object_of(subject)
    return self._is_dead and errors.illegal('the fiber is dead') or self
end

local function starter(name, start)
    return function(...)
        if type((...)) ~= 'function' then
            errors.illegal(name .. '(function, ...): bad arguments')
        end
        local self = setmetatable({0, _call = pack(...)}, fiber_mt)
        start(self)
        return self
    end
end
fiber.create, fiber.new = starter('fiber.create', native.fiber_start), starter('fiber.new', native.fiber_new)

function fiber.sleep(seconds)
    native.park(tonumber(seconds) or errors.illegal('Usage: fiber.sleep(delay)'))
end

function fiber.yield()
    native.park(0)
end

function fiber.stall()
    native.park()
end

function fiber.time() return (clock(0)) end
function fiber.clock() return (clock(1)) end
function fiber.time64() return clock(0, true) / 1000 end
function fiber.clock64() return clock(1, true) / 1000 end

function fiber.status(subject)
    local self = object_of(subject)
    if self._is_dead then
        return 'dead'
    end
    return self[1] == native.fiber_id() and 'running' or 'suspended'
end

function fiber.name(...)
    local has_subject = getmetatable((...)) == fiber_mt
    local self, name, options = living(has_subject and (...) or nil), select(has_subject and 2 or 1, ...)
    if name == nil then
        return self._name or 'lua'
    end
    name = tostring(name)
    if #name > MAX_NAME and not (options and options.truncate) then
        errors.illegal('Fiber name is too long')
    end
    self._name = name:sub(1, MAX_NAME)
end

function fiber.wakeup(subject)
    native.wake(living(subject)[1])
end

function fiber.cancel(subject)
    local self = living(subject)
    native.cancel(self[1])
    if self[1] == native.fiber_id() then
        native.test_cancel()
    end
end
fiber.kill = fiber.cancel

function fiber.set_joinable(subject, is_joinable)
    living(subject)._is_joinable = is_joinable
end

function fiber.join(subject, timeout)
    local self = living(subject)
    if not self._is_joinable then
        errors.illegal('the fiber is not joinable')
    elseif self[1] == native.fiber_id() then
        errors.illegal('cannot join itself')
    end
    local deadline = timeout and clock(1) + timeout
    self._ending = self._ending or fiber.cond()
    while not self._has_ended do
        if not self._ending:wait(deadline and math.max(deadline - clock(1), 0)) and not self._has_ended then
            return false, errors.typed('TimedOut', 'timed out')
        end
    end
    local results, failure = self._results or {n = 0}, self._failure
    bury(self)
    if failure then
        return false, failure
    end
    return true, unpack(results, 1, results.n)
end

function fiber.info()
    local all = {}
    for _, entry in ipairs(native.fiber_switches()) do
        local id, switches = unpack(entry)
        all[id] = {fid = id, csw = switches, name = fiber.find(id):name(), memory = {total = 0, used = 0}}
    end
    return all
end

local function seconds_of(slice, usage)
    local seconds = type(slice) == 'table' and slice.err or slice
    return type(seconds) == 'number' and seconds >= 0 and seconds or errors.illegal('Usage: ' .. usage)
end

function fiber.set_slice(slice) native.set_slice('run', seconds_of(slice, 'fiber.set_slice(slice)')) end
function fiber.extend_slice(slice) native.set_slice('more', seconds_of(slice, 'fiber.extend_slice(slice)')) end
function fiber.set_max_slice(slice) native.set_slice('all', seconds_of(slice, 'fiber.set_max_slice(slice)')) end

-- Code that has had its slice is stopped wherever it is, so there is nothing left to check.
fiber.check_slice = native.check_stack

for _, name in ipairs({'status', 'name', 'wakeup', 'cancel', 'set_joinable', 'join', 'testcancel'}) do
    Fiber[name] = fiber[name]
end

function Fiber.id(subject) return object_of(subject)[1] end
function Fiber:info() return fiber.info()[living(self)[1]] end
function Fiber:csw() return self:info().csw end

function Fiber:set_max_slice(slice)
    native.set_slice('fiber', seconds_of(slice, 'fiber:set_max_slice(slice)'), living(self)[1])
end

-- A client's mistakes are logged at most this often, in seconds.
local LOG_INTERVAL = 1
local next_line = 0

-- Turns the error that has ended a fiber into a code, a message and a stack for the wire.
runtime.hook('report', function(raised, traceback, is_alone)
    local failure, self = errors.of(raised), fiber.self()
    local is_bug = failure.type == 'LuajitError'
    traceback = traceback:gsub("\n\t%[C%]: at 0x%x+", ''):gsub('\n\tbuiltin/[^\n]*', '')
    if is_alone and runtime.is_trusted and self._on_failure then
        self._on_failure(failure, traceback)
    elseif is_alone and self._is_joinable then
        self._failure = failure
    elseif is_alone and failure.type ~= 'FiberIsCancelled' then
        native.log(2, ('the fiber %s has failed: %s\n%s'):format(self:name(), failure, traceback))
    elseif is_bug and clock(1) >= next_line then
        next_line = clock(1) + LOG_INTERVAL
        native.log(4, ('a call has failed: %s\n%s'):format(failure, traceback))
    end
    return errors.to_wire(failure, is_bug and traceback:find('\n\t[^[]') and traceback or nil)
end)

return fiber
