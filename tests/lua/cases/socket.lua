local errno = require('errno')
local fiber = require('fiber')
local fio = require('fio')
local socket = require('socket')

local function echo(client)
    for line in function() return client:read('\n') end do
        if line == '' then
            return
        end
        client:write(line)
    end
end

local function connected_pair()
    local listener = socket('AF_INET', 'SOCK_STREAM', 'tcp')
    listener:bind('127.0.0.1', 0)
    listener:listen()
    local near = socket.tcp_connect('127.0.0.1', listener:name().port)
    listener:readable()
    local far = listener:accept()
    listener:close()
    return near, far
end

case('a server answers its clients', function()
    local server, address = socket.tcp_server('127.0.0.1', 0, echo)
    local client = socket.tcp_connect('127.0.0.1', server:name().port)
    return address, client:write('a\nb\n'), client:read('\n'), client:read(2), client:peer().port == server:name().port, client:close(),
        server:close()
end)

case('a unix server replaces a file that nobody listens on, and no other', function()
    local stale = socket('AF_UNIX', 'SOCK_STREAM', 0)
    stale:bind('unix/', './s.sock')
    stale:close()
    local server = socket.tcp_server('unix/', './s.sock', {handler = echo, name = 'echo', prepare = function() return 5 end})
    local second = socket.tcp_server('unix/', './s.sock', echo)
    local name = server:name()
    server:close()
    while fio.path.exists('s.sock') do
        fiber.yield()
    end
    return name, second
end)

case('a read ends at the first delimiter, at its limit or at the end', function()
    local near, far = connected_pair()
    far:write('one\r\ntwo;three\r\nrest')
    far:close()
    return near:read('\r\n'), near:read({delimiter = {'\r\n', ';'}}), near:read({chunk = 3, delimiter = '\n'}), near:read(0),
        near:read({line = '\n'}), near:read(100), near:read(1)
end)

case('a read that times out loses nothing', function()
    local near, far = connected_pair()
    far:write('ab\r')
    near:readable()
    local first, code = near:read('\r\n', 0.01), near:errno()
    far:write('\nc')
    return first, code, near:read('\r\n'), near:error(), near:read(1)
end)

case('a long write waits for its reader', function()
    local near, far = connected_pair()
    local text = ('x'):rep(8 * 1024 * 1024) .. 'end'
    fiber.create(function() far:write(text) end)
    return near:read('end') == text
end)

case('sysread and syswrite never wait', function()
    local near, far = connected_pair()
    return near:sysread(), near:errno(), near:readable(0), near:writable(), far:syswrite('abc'), near:readable(), near:wait(),
        near:recv(1, 'MSG_PEEK'), near:sysread(2), near:sysread()
end)

case('shutdown ends one direction', function()
    local near, far = connected_pair()
    return near:shutdown('W'), far:read(1), far:write('a'), near:read(1), near:write('a'), near:errno()
end)

case('datagrams', function()
    local server, client = socket('AF_INET', 'SOCK_DGRAM', 'udp'), socket('AF_INET', 'SOCK_DGRAM', 'udp')
    server:bind('127.0.0.1', 0)
    local sent = client:sendto('127.0.0.1', server:name().port, ('x'):rep(2000))
    server:readable()
    local message, from = server:recvfrom()
    server:sendto(from.host, from.port, 'reply')
    client:readable()
    return sent, #message, from.host, from.family, client:recv(2), client:errno(), client:recv(), client:errno()
end)

case('options', function()
    local near = connected_pair()
    return near:setsockopt('SOL_SOCKET', 'SO_KEEPALIVE', true), near:getsockopt('SOL_SOCKET', 'SO_KEEPALIVE'),
        near:getsockopt('SOL_SOCKET', 'SO_TYPE'), near:nonblock(), near:nonblock(false), {near:linger(true, 2)}, {near:linger()},
        try(near.getsockopt, near, 'SOL_SOCKET', 'OTHER'), try(near.setsockopt, near, 'SOL_SOCKET', 'SO_TYPE', 1)
end)

case('iowait', function()
    local near = connected_pair()
    return socket.iowait(near:fd(), 'RW'), socket.iowait(near:fd(), 2), socket.iowait(near:fd(), 'R', 0.001),
        try(socket.iowait, near:fd(), 0)
end)

case('getaddrinfo', function()
    return socket.getaddrinfo('127.0.0.1', 80, {type = 'SOCK_STREAM'}), (socket.getaddrinfo('127.0.0.1', 'no-such-service'))
end)

case3('failures', function()
    local near = connected_pair()
    near:close()
    return try(socket.tcp_connect, 'unix/', './missing'), socket('AF_OTHER', 'SOCK_STREAM', 'tcp'), errno(), try(near.read, near, 1),
        try(socket.tcp_server, '127.0.0.1', 0), try(socket.from_fd, 'a')
end)

case('closing a socket wakes its reader', function()
    local near, far = connected_pair()
    local results = fiber.channel(1)
    fiber.create(function() results:put((pcall(near.readable, near)) ~= nil) end)
    near:close()
    return results:get(), far:read(1)
end)

case('a socket that is collected is closed', function()
    local near = connected_pair()
    repeat
        collectgarbage()
    until near:readable(0.01)
    return near:read(1)
end)

case3('a descriptor passes from one object to another', function()
    local first, second = socket.socketpair('AF_UNIX', 'SOCK_STREAM', 0)
    local fd = first:fd()
    first:detach()
    collectgarbage()
    local again = socket.from_fd(fd)
    return again:write('a'), second:read(1), second:name(), try(first.fd, first)
end)

case3('box.session.new serves a socket as a user', function()
    box.schema.user.create('adopted')
    box.schema.user.grant('adopted', 'super')
    local server = socket.tcp_server('127.0.0.1', 0, function(client)
        box.session.new({fd = client:fd(), user = 'adopted'})
        client:detach()
    end)
    return require('net.box').connect('127.0.0.1', server:name().port):eval('return box.session.user()')
end)
