-- Conditions and channels, which the module fiber gives out.

local native, import = ...
local errors = import('box/error')
local park, wake, fiber_id, clock = native.park, native.wake, native.fiber_id, native.clock

-- The fibers that wait for something are a ring of entries, with the oldest first. One that times out leaves it at once.
local function new_queue()
    local queue = {}
    queue.next, queue.previous = queue, queue
    return queue
end

local function remove(entry)
    if entry.next then
        entry.previous.next, entry.next.previous = entry.next, entry.previous
        entry.next = nil
    end
end

-- Wakes the oldest, and gives its entry.
local function signal(queue)
    local entry = queue.next
    if entry ~= queue then
        remove(entry)
        wake(entry.id)
        return entry
    end
end

-- Gives whether the fiber was woken in time.
local function wait(queue, entry, timeout)
    entry.id, entry.next, entry.previous = fiber_id(), queue, queue.previous
    queue.previous.next, queue.previous = entry, entry
    local has_parked, is_woken = pcall(park, timeout)
    remove(entry)
    -- A value that has been handed over must not be lost to a cancellation. The next wait raises that.
    if not has_parked and not entry.is_served then
        error(is_woken, 0)
    end
    return is_woken
end

-- Tarantool raises an error object for the misuse of a condition, and a string for that of a channel.
local function misuse_cond(usage)
    errors.illegal('Usage: cond:' .. usage)
end

local function misuse_channel(usage)
    error('usage: channel:' .. usage, 0)
end

local function is_timeout(value)
    local seconds = type(value) ~= 'string' and tonumber(value)
    return value == nil or seconds and seconds >= 0
end

local Cond = {}
local cond_mt = {__index = Cond}
function cond_mt.__tostring() return 'cond' end
cond_mt.__serialize = cond_mt.__tostring

local function waiters_of(cond, usage)
    return getmetatable(cond) == cond_mt and cond._waiters or misuse_cond(usage)
end

function Cond:wait(timeout)
    if not is_timeout(timeout) then
        misuse_cond('wait([timeout])')
    end
    return wait(waiters_of(self, 'wait([timeout])'), {}, tonumber(timeout))
end

function Cond:signal()
    signal(waiters_of(self, 'signal()'))
end

function Cond:broadcast()
    local waiters = waiters_of(self, 'broadcast()')
    repeat until not signal(waiters)
end

local Channel = {}
local channel_mt = {__index = Channel}

function channel_mt.__tostring(channel)
    return 'channel: ' .. (channel._is_closed and 'closed' or channel:count())
end
channel_mt.__serialize = channel_mt.__tostring

-- Waits until another fiber has served `entry`.
local function await_service(channel, queue, entry, timeout)
    local deadline = timeout and clock(1) + timeout
    while not entry.is_served and not channel._is_closed and timeout ~= 0 do
        if not wait(queue, entry, timeout) then
            break
        end
        timeout = deadline and math.max(deadline - clock(1), 0)
    end
    return entry.is_served == true
end

local function append(channel, value)
    channel._last = channel._last + 1
    channel._values[channel._last] = value
end

function Channel:put(...)
    local value, timeout = ...
    if getmetatable(self) ~= channel_mt or select('#', ...) == 0 or not is_timeout(timeout) then
        misuse_channel('put(var [, timeout])')
    elseif self._is_closed then
        return false
    end
    local reader = signal(self._readers)
    if reader then
        reader.value, reader.is_served = value, true
    elseif self:count() < self._size then
        append(self, value)
    else
        return await_service(self, self._writers, {value = value}, tonumber(timeout))
    end
    return true
end

function Channel:get(timeout)
    if getmetatable(self) ~= channel_mt or not is_timeout(timeout) then
        misuse_channel('get([timeout])')
    end
    local writer = signal(self._writers)
    if writer then
        writer.is_served = true
        append(self, writer.value)
    end
    if self:count() == 0 then
        local entry = {}
        await_service(self, self._readers, entry, tonumber(timeout))
        return entry.value
    end
    local value = self._values[self._first]
    self._values[self._first], self._first = nil, self._first + 1
    return value
end

-- What it holds can still be read.
function Channel:close()
    self._is_closed = true
    repeat until not signal(self._readers) and not signal(self._writers)
end

function Channel:count() return self._last - self._first + 1 end
function Channel:size() return self._size end
function Channel:is_empty() return self:count() == 0 end
function Channel:is_full() return self:count() >= self._size end
function Channel:is_closed() return self._is_closed end
function Channel:has_readers() return self._readers.next ~= self._readers end
function Channel:has_writers() return self._writers.next ~= self._writers end

return {
    cond = function()
        return setmetatable({_waiters = new_queue()}, cond_mt)
    end,
    channel = function(size)
        if size ~= nil and (type(size) ~= 'number' or size < 0) then
            error('fiber.channel(size): ' .. (type(size) == 'number' and 'negative size' or 'bad arguments'), 2)
        end
        return setmetatable({
            _size = math.floor(size or 0), _values = {}, _first = 1, _last = 0, _is_closed = false,
            _readers = new_queue(), _writers = new_queue(),
        }, channel_mt)
    end,
}
