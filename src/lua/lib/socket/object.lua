-- A socket. A method that fails gives nil or false, and leaves the cause in `errno`.

local native, import = ...
local ffi = import('ffi')
local errno = import('errno')
local host = import('host')
local names = import('socket/names')
local option, message = names.option, names.message

local READ_SIZE, MAX_DATAGRAM = 64 * 1024, 256 * 1024
-- A read that has no limit of its own fails with EMSGSIZE after so many bytes.
local MAX_READ = 256 * 1024 * 1024
local DIRECTIONS = {[0] = '', 'R', 'W', 'RW'}
local SHUTDOWNS = {R = 0, READ = 0, SHUT_RD = 0, W = 1, WRITE = 1, SHUT_WR = 1}
local READ_ONLY = {SO_ACCEPTCONN = true, SO_DOMAIN = true, SO_ERROR = true, SO_PROTOCOL = true, SO_TYPE = true}

local Socket = {}
local socket_mt = {__index = Socket}

local function new(handle)
    -- `_buffer` has, from `_start` on, what `read` has received and not given out.
    return setmetatable({_handle = handle, _guard = host.guard(native.fd_close, handle), _buffer = '', _start = 1}, socket_mt)
end

local function handle_of(self)
    if getmetatable(self) ~= socket_mt then
        error('Usage: socket:method()', 3)
    end
    return self._handle or error('attempt to use closed socket', 3)
end

-- Each of these two takes what a native has returned.
local function value(self, result, code)
    self._errno = code and errno(code)
    return result
end

local function done(self, _, code)
    return value(self, not code, code)
end

local function pack(...)
    return ffi.string(ffi.new('int[?]', select('#', ...), {...}), ffi.sizeof('int') * select('#', ...))
end

local function unpack_integers(bytes)
    local integers = ffi.new('int[2]')
    ffi.copy(integers, bytes, math.min(#bytes, ffi.sizeof(integers)))
    return integers[0], integers[1]
end

local function own_option(self, name)
    return (unpack_integers(native.socket_option(self._handle, option.SOL_SOCKET, option[name]) or ''))
end

local function describe(self, address)
    return address and names.address(address, own_option(self, 'SO_TYPE'), own_option(self, 'SO_PROTOCOL'))
end

local function endpoint(address, port)
    return {tostring(address), tostring(port or 0)}
end

function Socket:fd() return handle_of(self)[1] end
function Socket:errno() return self._errno or 0 end
function Socket:error() return self._errno and errno.strerror(self._errno) end
function Socket:name() return describe(self, value(self, native.socket_name(handle_of(self)))) end
function Socket:peer() return describe(self, value(self, native.socket_peer(handle_of(self)))) end
function Socket:bind(address, port) return done(self, native.socket_bind(handle_of(self), endpoint(address, port))) end
function Socket:listen(backlog) return done(self, native.socket_listen(handle_of(self), backlog or 256)) end
function Socket:sysconnect(address, port) return done(self, native.socket_connect(handle_of(self), endpoint(address, port))) end

function Socket:accept()
    local accepted = value(self, native.socket_accept(handle_of(self)))
    if not accepted then
        return nil
    end
    return new(accepted[1]), describe(self, accepted[2])
end

function Socket:nonblock(wanted)
    return value(self, native.socket_nonblock(handle_of(self), wanted and true))
end

function Socket:shutdown(how)
    return done(self, native.socket_shutdown(handle_of(self), tonumber(how) or SHUTDOWNS[how] or 2))
end

function Socket:close()
    local handle = handle_of(self)
    self._handle = nil
    -- A server's file goes at once and without a yield, so that a successor's is never removed in its place.
    if self._path then
        os.remove(self._path)
    end
    return done(self, native.fd_close(handle))
end

function Socket:detach()
    native.fd_detach(handle_of(self))
    self._handle = nil
end

local function wait(self, directions, timeout)
    return value(self, native.fd_wait(handle_of(self), directions, timeout)) or 0
end

function Socket:readable(timeout) return wait(self, host.READ, timeout) ~= 0 end
function Socket:writable(timeout) return wait(self, host.WRITE, timeout) ~= 0 end
function Socket:wait(timeout) return DIRECTIONS[wait(self, host.READ + host.WRITE, timeout)] end

-- Gives the numbers of a level and an option, or nothing for a level that is unknown.
local function find_option(level, name)
    level = level == 'SOL_SOCKET' and option.SOL_SOCKET or names.number('protocol', type(level) == 'string'
        and level:lower():gsub('^sol_', ''):gsub('^ipproto_', '') or level)
    return level, level and (names.number('option', name) or error('Unknown socket option name: ' .. tostring(name), 3))
end

function Socket:getsockopt(level, name)
    local level_number, number = find_option(level, name)
    if name == 'SO_LINGER' then
        return self:linger()
    elseif not level_number then
        return done(self, nil, errno.EINVAL)
    end
    local bytes = value(self, native.socket_option(handle_of(self), level_number, number))
    return bytes and (name == 'SO_BINDTODEVICE' and bytes:match('^%Z*') or (unpack_integers(bytes)))
end

function Socket:setsockopt(level, name, setting)
    local level_number, number = find_option(level, name)
    if READ_ONLY[name] then
        error(('Socket option %s is read only'):format(name), 2)
    elseif name == 'SO_LINGER' then
        error('Use s:linger(active[, timeout])', 2)
    elseif not level_number then
        return done(self, nil, errno.EINVAL)
    end
    local bytes = name == 'SO_BINDTODEVICE' and tostring(setting) or pack(tonumber(setting) or setting and 1 or 0)
    return done(self, native.socket_set_option(handle_of(self), level_number, number, bytes))
end

function Socket:linger(is_active, timeout)
    if is_active ~= nil then
        local setting = pack(is_active and 1 or 0, timeout or 0)
        if not done(self, native.socket_set_option(handle_of(self), option.SOL_SOCKET, option.SO_LINGER, setting)) then
            return nil
        end
        return is_active, timeout or 0
    end
    local bytes = value(self, native.socket_option(handle_of(self), option.SOL_SOCKET, option.SO_LINGER))
    if not bytes then
        return nil
    end
    local active, seconds = unpack_integers(bytes)
    return active ~= 0, seconds
end

local function send(self, bytes, flags, to)
    local handle, bits = handle_of(self), host.bits(flags, message)
    if not bits then
        return value(self, nil, errno.EINVAL)
    end
    return value(self, native.socket_send(handle, bytes, bits, to))
end

function Socket:send(bytes, flags) return send(self, bytes, flags) end
function Socket:sendto(address, port, bytes, flags) return send(self, bytes or '', flags, endpoint(address, port)) end
function Socket:syswrite(data, size) return send(self, type(data) == 'cdata' and ffi.string(data, size) or data) end

-- Without a size it takes a whole datagram.
local function receive(self, size, flags)
    local handle, bits = handle_of(self), host.bits(flags, message)
    if not bits or size and size < 0 then
        return value(self, nil, errno.EINVAL)
    end
    size = size or own_option(self, 'SO_TYPE') == names.type.SOCK_DGRAM and MAX_DATAGRAM or 512
    return value(self, native.socket_receive(handle, size, bits))
end

function Socket:recv(size, flags)
    local received = receive(self, size, flags)
    return received and received.bytes
end

function Socket:recvfrom(size, flags)
    local received = receive(self, size, flags)
    if not received then
        return nil
    end
    return received.bytes, describe(self, received.from)
end

function Socket:sysread(first, size)
    local buffer = type(first) == 'cdata' and not tonumber(first) and first
    size = tonumber(buffer and size or first) or 4096
    if size < 0 then
        error('socket:sysread(): size can not be negative', 2)
    end
    local received = value(self, native.socket_receive(handle_of(self), size, 0))
    if not (received and buffer) then
        return received and received.bytes
    end
    ffi.copy(buffer, received.bytes, #received.bytes)
    return #received.bytes
end

function Socket:write(bytes, timeout)
    local code = host.write_all(native.socket_send, handle_of(self), bytes, host.deadline(timeout), 0)
    return value(self, not code and #bytes or nil, code)
end

-- Gives the position in the buffer at which a read ends, if that has come. It may take `room` more bytes.
local function end_of_read(self, delimiters, room)
    local stop = self._start + room - 1
    for _, delimiter in ipairs(delimiters) do
        stop = math.min(stop, select(2, self._buffer:find(delimiter, self._start, true)) or stop)
    end
    return stop <= #self._buffer and stop
end

local function take(self, stop)
    local bytes = self._buffer:sub(self._start, stop)
    self._start = self._start + #bytes
    return bytes
end

-- Moves bytes to `parts` until the read is complete, so each is copied and searched once. Gives the errno of a failure.
local function gather(self, parts, delimiters, limit, deadline)
    local handle, taken, overlap = self._handle, 0, 0
    for _, delimiter in ipairs(delimiters) do
        overlap = math.max(overlap, #delimiter - 1)
    end
    while true do
        local stop = end_of_read(self, delimiters, limit - taken)
        table.insert(parts, take(self, stop or math.max(#self._buffer - overlap, 0)))
        taken = taken + #parts[#parts]
        if stop then
            return nil
        elseif limit == math.huge and taken > MAX_READ then
            return errno.EMSGSIZE
        end
        local received, code = host.when_ready(native.socket_receive, handle, host.READ, deadline, READ_SIZE, 0)
        if code then
            return code
        elseif received.bytes == '' then
            table.insert(parts, take(self, -1))
            return nil
        end
        self._buffer, self._start = take(self, -1) .. received.bytes, 1
    end
end

function Socket:read(wanted, timeout)
    handle_of(self)
    local limit, delimiters = type(wanted) == 'number' and wanted or nil, type(wanted) == 'string' and wanted or nil
    if type(wanted) == 'table' then
        limit, delimiters = wanted.chunk or wanted.size, wanted.delimiter or wanted.line
    elseif not limit and not delimiters then
        error('Usage: s:read(delimiter|chunk|{delimiter = x, chunk = x}, timeout)', 2)
    end
    if limit and limit < 0 then
        error('socket:read(): limit can not be negative', 2)
    end
    local parts = {}
    delimiters = type(delimiters) == 'table' and delimiters or {delimiters}
    local has_returned, failure = pcall(gather, self, parts, delimiters, limit or math.huge, host.deadline(timeout))
    if not failure then
        return value(self, table.concat(parts))
    end
    self._buffer, self._start = table.concat(parts) .. take(self, -1), 1
    if not has_returned then
        error(failure, 0)
    end
    return value(self, nil, failure)
end

function socket_mt.__serialize(self)
    local before = self._errno
    local shown = self._handle and {fd = self:fd(), name = self:name(), peer = self:peer()} or {fd = -1}
    self._errno = before
    return shown
end

function socket_mt.__tostring(self)
    local shown = socket_mt.__serialize(self)
    local function part(label, address)
        return address and (', %s %s:%s'):format(label, address.host, address.port) or ''
    end
    return 'fd ' .. shown.fd .. part('aka', shown.name) .. part('peer', shown.peer)
end

return {new = new, DIRECTIONS = DIRECTIONS}
