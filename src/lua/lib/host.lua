-- What the modules that reach the host share.

local native, import = ...
local ffi = import('ffi')
local errno = import('errno')
local errors = import('box/error')

local host = {READ = 1, WRITE = 2}

-- One call gets no more of a long string, so a slow reader does not cause the rest to be copied again and again.
local WRITE_SIZE = 256 * 1024
-- A sender that never pauses must not keep the other fibers from running. They get a turn after so many reads.
local READS_PER_TURN = 64

local reads = 0

-- Gives a value whose collection calls `release(subject)`. Neither of these may refer to the value's holder.
function host.guard(release, subject)
    -- Natives fail once the node has stopped, and by then all is closed anyway.
    return ffi.gc(ffi.new('char[1]'), function() pcall(release, subject) end)
end

function host.deadline(timeout)
    return timeout and native.clock(1) + timeout
end

function host.remaining(deadline)
    return deadline and math.max(deadline - native.clock(1), 0)
end

function host.system_error(context, code)
    local failure = errors.typed('SystemError', ('%s: %s'):format(context, errno.strerror(code)), code)
    errno(code)
    return failure
end

function host.timed_out()
    return errors.typed('TimedOut', 'timed out', errno.ETIMEDOUT)
end

-- A yield would abort a transaction, so there is none in one.
function host.give_turn()
    if not native.is_in_txn() then
        native.park(0)
    end
end

-- Calls a native on a descriptor, and waits and tries again while that would block. A failure is nil and an errno.
function host.when_ready(call, handle, direction, deadline, ...)
    if direction == host.READ then
        reads = (reads + 1) % READS_PER_TURN
        if reads == 0 then
            host.give_turn()
        end
    end
    while true do
        local result, code = call(handle, ...)
        if code == errno.EAGAIN then
            local _, failure = native.fd_wait(handle, direction, host.remaining(deadline))
            if failure then
                return nil, failure
            end
        elseif code ~= errno.EINTR then
            return result, code
        end
    end
end

-- Gives the errno of a failure, and else nothing.
function host.write_all(write, handle, bytes, deadline, ...)
    local done = 0
    while done < #bytes do
        local count, code = host.when_ready(write, handle, host.WRITE, deadline, bytes:sub(done + 1, done + WRITE_SIZE), ...)
        if code then
            return code
        end
        done = done + count
    end
end

-- Takes a number, a name or a list of names. Gives their bits, or else nil and the name that is unknown.
function host.bits(flags, known)
    if type(flags) == 'number' then
        return flags
    end
    local bits = 0
    for _, name in pairs(type(flags) == 'table' and flags or {flags}) do
        if not known[name] then
            return nil, tostring(name)
        end
        bits = bit.bor(bits, known[name])
    end
    return bits
end

-- Takes an address in any of Tarantool's forms, and gives it in lycosa's.
function host.address_text(address)
    local parameters = {}
    if type(address) == 'table' then
        for name, value in pairs(address.params or {}) do
            table.insert(parameters, ('%s=%s'):format(name, type(value) == 'table' and value[1] or value))
        end
        address = address.uri or address[1]
    end
    local text = tostring(address):gsub('^%a+://', '')
    return #parameters == 0 and text or text .. (text:find('?', 1, true) and '&' or '?') .. table.concat(parameters, '&')
end

return host
