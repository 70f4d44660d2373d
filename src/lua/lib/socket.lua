-- The module socket.

local native, import = ...
local errno = import('errno')
local fiber = import('fiber')
local host = import('host')
local names = import('socket/names')
local object = import('socket/object')

local UNIX_HOST = 'unix/'
-- A server that has run out of descriptors waits for so many seconds.
local ACCEPT_PAUSE = 0.1

local socket = {}

local function fail(code, text)
    text = text or errno.strerror(code)
    errno(code)
    return nil, text
end

-- Gives what the native has made, or else sets errno.
local function make(call, family, kind, protocol)
    family, kind, protocol = names.number('family', family), names.number('type', kind), names.number('protocol', protocol)
    local made, code = nil, family and kind and errno.EPROTOTYPE or errno.EINVAL
    if family and kind and protocol then
        made, code = call({family, kind, protocol})
    end
    errno(code)
    return made
end

local function open(family, kind, protocol)
    local handle = make(native.socket_open, family, kind, protocol)
    return handle and object.new(handle)
end

function socket.socketpair(family, kind, protocol)
    local pair = make(native.socket_pair, family, kind, protocol)
    if not pair then
        return nil
    end
    return object.new(pair[1]), object.new(pair[2])
end

function socket.from_fd(fd)
    if type(fd) ~= 'number' then
        error('fd must be a number', 2)
    end
    -- One that is not open gives a socket on which every call fails.
    return object.new(native.fd_claim(fd) or {fd, 0})
end

function socket.iowait(fd, events, timeout)
    if fd == nil and timeout == nil then
        error('Usage: iowait(fd, events [, timeout])', 2)
    end
    local text = tostring(events):upper()
    local wanted = tonumber(events) or (text:find('R') and host.READ or 0) + (text:find('W') and host.WRITE or 0)
    local ready = 0
    if fd == nil or fd < 0 then
        native.park(timeout)
    elseif (object.DIRECTIONS[wanted] or '') == '' then
        error("Usage: iowait(fd, 1 | 'r' | 2 | 'w' | 3 | 'rw' [, timeout])", 2)
    else
        ready = native.fd_wait_by_number(fd, wanted, timeout) or 0
    end
    return type(events) == 'string' and object.DIRECTIONS[ready] or ready
end

function socket.getaddrinfo(address, port, timeout, options)
    if type(timeout) == 'table' and options == nil then
        timeout, options = nil, timeout
    end
    options = options or {}
    local hints = {
        family = names.number('family', options.family or 0), kind = names.number('type', options.type or 0),
        protocol = names.number('protocol', options.protocol or 0), flags = host.bits(options.flags, names.lookup),
    }
    if not (hints.family and hints.kind and hints.protocol and hints.flags) then
        return fail(errno.EINVAL)
    end
    local lookup, code = native.resolve(address and tostring(address), port and tostring(port), hints, timeout)
    if code then
        return fail(code, code == errno.ETIMEDOUT and 'timed out' or nil)
    elseif lookup.problem then
        return fail(errno.EIO, ('getaddrinfo: %s: %s'):format(lookup.problem, errno.strerror(errno.EIO)))
    end
    for position, found in ipairs(lookup.found) do
        lookup.found[position] = names.address(found[1], found[2], found[3])
    end
    return lookup.found
end

-- Gives a socket on which `start` has succeeded, and the address that it was for. `start` gives the errno of a failure.
local function first_that_works(address, port, timeout, flags, start)
    local candidates, problem = {{host = UNIX_HOST, port = port, family = 'AF_UNIX', type = 'SOCK_STREAM', protocol = 0}}, nil
    if address ~= UNIX_HOST then
        candidates, problem = socket.getaddrinfo(address, port, timeout, {type = 'SOCK_STREAM', flags = flags})
    end
    if not candidates then
        return nil, problem
    end
    local code = errno.EINVAL
    for _, candidate in ipairs(candidates) do
        local opened = open(candidate.family, candidate.type, candidate.protocol)
        if not opened then
            code = errno()
        else
            code = start(opened, candidate)
            if not code then
                return opened, candidate
            end
            opened:close()
        end
    end
    return fail(code)
end

function socket.tcp_connect(address, port, timeout)
    local deadline = host.deadline(timeout)
    local connected, problem = first_that_works(address, port, timeout, nil, function(client, to)
        if client:sysconnect(to.host, to.port) then
            return nil
        elseif client:errno() ~= errno.EINPROGRESS or not client:writable(host.remaining(deadline)) then
            return client:errno()
        end
        local code = client:getsockopt('SOL_SOCKET', 'SO_ERROR')
        return code ~= 0 and code or nil
    end)
    if not connected then
        return nil, problem
    end
    return connected
end

-- A unix socket that nobody listens on has been left by a process that is gone.
local function remove_stale(path)
    local fio = import('fio')
    local stat = fio.lstat(path)
    if not (stat and stat:is_sock()) then
        return false
    end
    local probe = socket.tcp_connect(UNIX_HOST, path)
    if probe then
        probe:close()
    end
    return not probe and errno() == errno.ECONNREFUSED and fio.unlink(path)
end

local function listen(server, at, prepare)
    local backlog
    if prepare then
        backlog = prepare(server)
    else
        server:setsockopt('SOL_SOCKET', 'SO_REUSEADDR', true)
    end
    local is_bound = server:bind(at.host, at.port)
        or at.host == UNIX_HOST and server:errno() == errno.EADDRINUSE and remove_stale(at.port) and server:bind(at.host, at.port)
    return not (is_bound and server:listen(backlog)) and server:errno() or nil
end

local function hang_up(client)
    if client._handle then
        client:shutdown()
        client:close()
    end
end

local function serve(options, client, from)
    fiber.name(('%s/%s:%s'):format(options.name, from.host, from.port), {truncate = true})
    -- No pcall outlasts the end of a slice, but this is called even then.
    fiber.self()._on_failure = function(failure, traceback)
        hang_up(client)
        if failure.type ~= 'FiberIsCancelled' then
            native.log(2, ('the fiber %s has failed: %s\n%s'):format(fiber.name(), failure, traceback))
        end
    end
    options.handler(client, from)
    hang_up(client)
end

local function accept_all(options, server, at)
    fiber.name(('%s/%s:%s'):format(options.name, at.host, at.port), {truncate = true})
    while server._handle and server:readable() and server._handle do
        local client, from = server:accept()
        local problem = not client and server:errno() ~= errno.EAGAIN and server:error()
        if client then
            local has_started, failure = pcall(fiber.create, serve, options, client, from or at)
            problem = not has_started and client:close() and failure
        elseif server:errno() == errno.EINVAL then
            -- It has been shut down.
            return
        end
        if problem then
            native.log(2, ('%s cannot accept a client: %s'):format(fiber.name(), problem))
            fiber.sleep(ACCEPT_PAUSE)
        end
    end
end

function socket.tcp_server(address, port, handler, timeout)
    local given = type(handler) == 'table' and handler or {handler = handler}
    local options = {handler = given.handler, name = given.name or 'server'}
    if type(given.handler) ~= 'function' or given.prepare ~= nil and type(given.prepare) ~= 'function' then
        error('Usage: socket.tcp_server(host, port, handler | opts)', 2)
    end
    local server, at = first_that_works(address, port, timeout, 'AI_PASSIVE', function(opened, candidate)
        return listen(opened, candidate, given.prepare)
    end)
    if server then
        server._path = at.host == UNIX_HOST and import('fio').abspath(at.port) or nil
        fiber.create(accept_all, options, server, at)
    end
    return server, at
end

return setmetatable(socket, {__call = function(_, ...) return open(...) end})
