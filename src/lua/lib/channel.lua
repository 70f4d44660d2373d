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

local function check_timeout(timeout, usage)
    local seconds = type(timeout) ~= 'string' and tonumber(timeout)
    if timeout ~= nil and not (seconds and seconds >= 0) then
        errors.illegal('Usage: ' .. usage)
    end
    return seconds or nil
end

local Cond = {}
local cond_mt = {__index = Cond}
function cond_mt.__tostring() return 'cond' end
cond_mt.__serialize = cond_mt.__tostring

function Cond:wait(timeout)
    return wait(self._waiters, {}, check_timeout(timeout, 'cond:wait([timeout])'))
end

function Cond:signal()
    signal(self._waiters)
end

function Cond:broadcast()
    repeat until not signal(self._waiters)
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
        local is_woken = wait(queue, entry, timeout)
        timeout = is_woken and deadline and math.max(deadline - clock(1), 0) or not is_woken and 0 or nil
    end
    return entry.is_served == true
end

local function append(channel, value)
    channel._last = channel._last + 1
    channel._values[channel._last] = value
end

function Channel:put(...)
    if select('#', ...) == 0 then
        errors.illegal('Usage: channel:put(var [, timeout])')
    end
    local value, timeout = ...
    timeout = check_timeout(timeout, 'channel:put(var [, timeout])')
    if self._is_closed then
        return false
    end
    local reader = signal(self._readers)
    if reader then
        reader.value, reader.is_served = value, true
    elseif self:count() < self._size then
        append(self, value)
    else
        return await_service(self, self._writers, {value = value}, timeout)
    end
    return true
end

function Channel:get(timeout)
    timeout = check_timeout(timeout, 'channel:get([timeout])')
    local writer = signal(self._writers)
    if writer then
        writer.is_served = true
        append(self, writer.value)
    end
    if self:count() == 0 then
        local entry = {}
        await_service(self, self._readers, entry, timeout)
        return entry.value
    end
    local value = self._values[self._first]
    self._values[self._first], self._first = nil, self._first + 1
    return value
end

function Channel:close()
    self._is_closed, self._values, self._first, self._last = true, {}, 1, 0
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
            errors.illegal(type(size) == 'number' and 'fiber.channel(size): negative size' or 'fiber.channel(size): bad arguments')
        end
        return setmetatable({
            _size = math.floor(size or 0), _values = {}, _first = 1, _last = 0, _is_closed = false,
            _readers = new_queue(), _writers = new_queue(),
        }, channel_mt)
    end,
}
