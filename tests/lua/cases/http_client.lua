local http = require('http.client')
local json = require('json')
local socket = require('socket')

-- It answers with what it has been sent, as JSON. The path may ask for something else.
local server = socket.tcp_server('127.0.0.1', 0, function(client)
    local head, request = client:read('\r\n\r\n'), {headers = {}}
    request.method, request.path = head:match('^(%S+) (%S+)')
    for name, value in head:gmatch('\n([^:]+): ([^\r]*)') do
        request.headers[name:lower()] = value
    end
    request.body = client:read(tonumber(request.headers['content-length']) or 0)
    if request.path == '/silent' then
        return client:read(1)
    elseif request.path == '/chunked' then
        return client:write('HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n')
    elseif request.path ~= '/nothing' then
        local status, body = request.path:match('^/(%d+)') or 200, request.path == '/empty' and '' or json.encode(request)
        client:write(('HTTP/1.1 %s Any\r\nLocation: /moved\r\nSet-Cookie: a=b; Path=/\r\nX-Twice: 1\r\nX-Twice: 2\r\n'):format(status)
            .. ('Content-Length: %d\r\n\r\n%s'):format(#body, request.method == 'HEAD' and '' or body))
    end
end)
local url = 'http://127.0.0.1:' .. server:name().port

local function seen(response)
    local request = json.decode(response.body)
    return {request.method, request.path, request.body}
end

case('a response has its status, headers and cookies', function()
    local response = http.get(url .. '/empty')
    return response.status, response.reason, response.proto, response.headers['x-twice'], response.cookies, response.body
end)

case('each method', function()
    return seen(http.get(url)), seen(http.post(url, 'a')), seen(http.put(url, 'b')), seen(http.patch(url, 'c')), seen(http.delete(url)),
        seen(http.options(url)), seen(http.request('POST', url .. '/x', '')), http.head(url).status
end)

case('headers are sent', function()
    local headers = json.decode(http.post(url, 'a', {headers = {['X-Own'] = 'v', ['Content-Type'] = 'a/b'}}).body).headers
    return headers['x-own'], headers['content-type'], headers.accept, headers['user-agent']
end)

case('a status of failure is no error', function()
    local response = http.get(url .. '/404')
    return response.status, response.reason, http.get(url .. '/chunked').body
end)

case('a redirection is followed unless that is turned off', function()
    return seen(http.get(url .. '/302')), http.get(url .. '/302', {follow_location = false}).status
end)

case3('parameters go into the address or the body', function()
    return seen(http.get(url, {params = {a = 'b c&'}})), seen(http.post(url, nil, {params = {a = 'b c&'}})),
        try(http.post, url, 'a', {params = {a = 1}})
end)

case3('a table is sent as JSON, and a response is decoded', function()
    local request, empty = http.post(url, {a = 1}):decode(), http.get(url .. '/empty')
    return request.body, request.headers['content-type'], try(empty.decode, empty)
end)

case3('a request that gets no response has a status of its own', function()
    local unheard = socket('AF_INET', 'SOCK_STREAM', 'tcp')
    unheard:bind('127.0.0.1', 0)
    local refused, silent = http.get('http://127.0.0.1:' .. unheard:name().port), http.get(url .. '/silent', {timeout = 0.05})
    unheard:close()
    return refused.status, refused.reason, silent.status, silent.reason, http.get(url .. '/nothing').status
end)

case3('bad arguments', function()
    return try(http.get), try(http.get, 'other://127.0.0.1'), try(http.post, url, print), try(http.get, url, {headers = {a = 1}}),
        try(http.post, url, {}, {headers = {['content-type'] = 'a/b'}})
end)

case('a client counts its requests', function()
    local client = http.new({max_connections = 1})
    client:get(url)
    client:get(url .. '/404')
    local stat = client:stat()
    return stat.total_requests, stat.http_200_responses, stat.http_other_responses, stat.active_requests
end)
