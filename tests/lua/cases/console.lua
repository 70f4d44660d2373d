local console = require('console')
local fiber = require('fiber')
local socket = require('socket')

local server = console.listen('127.0.0.1:0')

-- Gives a function that sends a line and reads a document, the socket, and the greeting.
local function connect()
    local client = socket.tcp_connect('127.0.0.1', server:name().port)
    local greeting = client:read(128)
    return function(line)
        client:write(line and line .. '\n' or '')
        return client:read('\n...\n')
    end, client, greeting
end

case('eval shows its results as YAML', function()
    return console.eval('1, nil, {a = {1}}'), console.eval('local a = 1'), console.eval(''), console.eval('box.tuple.new({1, "a"})')
end)

case('eval shows errors', function()
    return console.eval('error("a", 0)'), console.eval('a ='), console.eval('error()'), console.eval('box.error({reason = "b"})')
end)

case3('commands', function()
    return console.eval('\\set language lua'), console.eval('\\set language'), console.eval('\\other'), console.eval('\\set other')
end)

case3('results may be shown as Lua', function()
    return console.eval('\\set output lua'), console.eval('1, nil, {"a\\n", {b = box.NULL}}'), console.eval('error("a", 0)'),
        console.eval('\\set output yaml')
end)

case('completion', function()
    rawset(_G, 'sample', setmetatable({alpha = 1, always = print}, {__index = {beta = print}}))
    local function complete(word)
        local found = console.completion_handler(word, 0, #word)
        table.sort(found or {})
        return found
    end
    return complete('sampl'), complete('sample.al'), complete('sample:b'), complete('sample.z')
end)

case('a client is greeted, and is admin', function()
    local ask, _, greeting = connect()
    return #greeting, greeting:match('^Tarantool [%d.]+ (%b())'), greeting:sub(65), ask('box.session.type(), box.session.user()'),
        ask('box.session.peer():match("^[%d.]+")')
end)

case('a delimiter allows several lines', function()
    local ask = connect()
    return ask('require("console").delimiter(";")'), ask('if true then\nreturn 1\nend;'), ask('require("console").delimiter("");'), ask('2')
end)

case3('a backslash continues a line, once that is turned on', function()
    local ask = connect()
    return ask('if true then'), ask('\\set continuation on'), ask('if true then \\\nreturn "a\\\nb" \\\nend')
end)

case('a push comes before the result', function()
    local ask = connect()
    return ask('box.session.push(1)'), ask()
end)

case('the triggers of sessions run', function()
    local events = fiber.channel(100)
    local function note(event)
        return function() events:put({event, box.session.id()}) end
    end
    local on_connect, on_disconnect = box.session.on_connect(note('connect')), box.session.on_disconnect(note('disconnect'))
    local ask, client = connect()
    local id, own = tonumber(ask('box.session.id()'):match('%d+')), {}
    client:close()
    while #own < 2 do
        local event = events:get()
        own[#own + 1] = event[2] == id and event[1] or nil
    end
    box.session.on_connect(nil, on_connect)
    box.session.on_disconnect(nil, on_disconnect)
    return own
end)

case('what needs a console says so', function()
    return try(console.delimiter, ';'), try(console.connect, 'unix/:./missing.sock'), try(console.listen, 'a:b:c:d')
end)
