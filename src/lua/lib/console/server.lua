-- The text console on a socket. Whoever can connect to it is admin.

local native, import = ...
local runtime = import('runtime')
local fiber = import('fiber')
local host = import('host')
local socket = import('socket')
local evaluate = import('console/evaluate')
local triggers = import('box/session')._triggers

-- A client that sends a longer statement is dropped.
local MAX_STATEMENT = 16 * 1024 * 1024

local GREETING = ('%-63s\n%-63s\n'):format(
    ('Tarantool %s (Lua console)'):format(runtime.globals._TARANTOOL:match('^[%d.]+')), "type 'help' for interactive help")

-- Gives nothing once the client has gone.
local function read_statement(client)
    local text = ''
    while true do
        local line = client:read({delimiter = '\n', chunk = MAX_STATEMENT - #text})
        if not line or line:sub(-1) ~= '\n' then
            return nil
        end
        text = text .. line
        local statement = evaluate.whole_statement(text:sub(1, text:sub(-2) == '\r\n' and -3 or -2))
        if statement then
            return statement
        end
    end
end

-- An answer waits for the writes that it may show, and gives way to the error if they are undone.
local function answer(client, text)
    local has_committed, outcome = pcall(client.write, client, text)
    if has_committed then
        return outcome
    end
    return client:write(evaluate.show(false, outcome))
end

local function converse(client, settings)
    -- It shows no data, so it waits for no commit.
    client:syswrite(GREETING)
    while settings.is_running do
        local statement = read_statement(client)
        if not statement or not answer(client, evaluate.run(statement)) then
            return
        end
        -- Statements that have come together do not share one slice.
        host.give_turn()
    end
end

local function serve(client, peer)
    local session, settings = native.session_object(), evaluate.settings()
    session.type, settings.delimiter, settings.is_running = 'console', '', true
    session.peer = peer.host == 'unix/' and 'unix/:(socket)' or ('%s:%s'):format(peer.host, peer.port)
    function session.push(value)
        assert(client:write(evaluate.show_push(value)), 'the console has been closed')
    end
    triggers.on_connect:run()
    -- A statement that exceeds its slice ends the fiber, and so the session.
    local own = fiber.self()
    local hang_up = own._on_failure
    function own._on_failure(failure, traceback)
        pcall(client.syswrite, client, evaluate.show(false, failure))
        hang_up(failure, traceback)
        triggers.on_disconnect:run()
    end
    converse(client, settings)
    own._on_failure = hang_up
    triggers.on_disconnect:run()
end

local function listen(address)
    local is_valid, place = pcall(native.split_address, host.address_text(address))
    if not is_valid then
        error('Usage: console.listen("[host:]port")', 2)
    elseif host.address_text(address):find('[?@]') and place[1] ~= 'unix/' then
        error('console.listen: the console has no logins and no TLS; listen on a unix socket, or use `lycosa console`', 2)
    end
    local server, problem = socket.tcp_server(place[1], place[2], {handler = serve, name = 'console'})
    return server or error(('failed to create server %s:%s: %s'):format(place[1] or '0.0.0.0', place[2], problem), 2)
end

return {listen = listen}
