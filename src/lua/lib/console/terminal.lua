-- The console on standard input, and pointing it at another node.

local native, import = ...
local fiber = import('fiber')
local host = import('host')
local complete = import('console/complete')
local evaluate = import('console/evaluate')

local GREETING_SIZE, CONNECT_TIMEOUT = 128, 10

local terminal = {}

-- What the statements go to has a name, `run` and `complete`. Another node has `close` too.
local here = {name = 'lycosa', run = evaluate.run, complete = function(word) return complete(word, 0, #word) end}
local target, is_started = here, false

local function write(text)
    io.stdout:write(text, text:sub(-1) == '\n' and '' or '\n')
    io.stdout:flush()
end

local function binary_target(connection)
    local function show_push(_, value)
        write(evaluate.show_push(value))
    end
    return {
        run = function(statement) return connection:eval("return require('console').eval(...)", {statement}, {on_push = show_push}) end,
        complete = function(word) return connection:eval("return require('console').completion_handler(...)", {word, 0, #word}) end,
        close = function() connection:close() end,
    }
end

-- The other console gets each statement as one line, and stays with YAML, whose end can be told.
local function text_target(client)
    local function run(statement)
        assert(client:write(("require('console').eval(%q)"):format(statement):gsub('\\\n', '\\n') .. '\n'), 'Peer closed')
        while true do
            local document = client:read('\n...\n')
            assert(document and document ~= '', 'Peer closed')
            if not document:find('^%%TAG') then
                return import('yaml').decode(document)[1]
            end
            write(document)
        end
    end
    return {
        run = function(statement)
            return statement:find('^%s*\\%a+%s+[od]') and evaluate.show(false, 'a remote text console keeps this setting') or run(statement)
        end,
        complete = function() end,
        close = function() client:close() end,
    }
end

local function open(address, options)
    local timeout = options and options.timeout or CONNECT_TIMEOUT
    local connection = import('net_box').connect(address, {connect_timeout = timeout, fetch_schema = false})
    local opened = connection:is_connected() and binary_target(connection)
    if not opened and connection.error:find('^Invalid greeting') then
        local client = import('socket').tcp_connect(connection.host or '127.0.0.1', connection.port, timeout)
        opened = client and (client:read(GREETING_SIZE, timeout) or ''):find('(Lua console)', 1, true) and text_target(client)
    end
    if not opened then
        error('Connection is not established: ' .. connection.error, 0)
    end
    opened.name = ('%s:%s'):format(connection.host or 'localhost', connection.port)
    -- This fails now if the user may not run code there.
    opened.run('')
    return opened
end

local function disconnect()
    if target ~= here then
        target.close()
        target = here
    end
end

function terminal.connect(address, options)
    if not evaluate.settings().is_terminal then
        error('console.connect() need existing console', 2)
    end
    target = open(host.address_text(address), options)
    return true
end

local function completions(word)
    local is_done, words = pcall(target.complete, word)
    return is_done and type(words) == 'table' and {unpack(words, 2)} or {}
end

-- Gives nothing at the end of the input. `previous` goes into the history.
local function read_statement(previous)
    local text
    while true do
        local prompt = (text and (' '):rep(#target.name) or target.name) .. '> '
        local event, _, problem = native.terminal({read = {prompt = prompt, previous = previous}})
        while type(event) == 'table' and event.complete do
            event, _, problem = native.terminal({completions = completions(event.complete)})
        end
        previous = nil
        if event == nil then
            error('console: ' .. problem, 0)
        elseif event == 'end' then
            return text
        elseif event == 'interrupted' then
            text = nil
        elseif text or event.line:find('%S') then
            text = (text and text .. '\n' or '') .. event.line
            local statement = evaluate.whole_statement(text)
            if statement then
                return statement
            end
        end
    end
end

local function converse(settings)
    fiber.name('interactive')
    local session, statement = native.session_object(), nil
    session.type, session.console = 'repl', settings
    function session.push(value)
        write(evaluate.show_push(value))
    end
    while settings.is_running do
        statement = read_statement(statement)
        if target ~= here and (not statement or statement:find('^%s*\\q')) then
            disconnect()
        elseif not statement then
            return
        else
            local is_done, output = pcall(target.run, statement)
            native.await_commits()
            write(is_done and output or evaluate.show(false, output))
            if not is_done then
                disconnect()
            end
        end
    end
end

function terminal.start()
    if is_started then
        error('console is already started', 2)
    end
    is_started = true
    local settings = {is_terminal = true, is_running = true, delimiter = ''}
    local is_done, failure
    -- A statement that exceeds its slice ends its fiber. That must not be the script's, which would stop the node.
    repeat
        local conversation = fiber.new(converse, settings)
        conversation:set_joinable(true)
        is_done, failure = conversation:join()
        local is_interrupted = not is_done and failure.message:find('^fiber slice is exceeded')
        if is_interrupted then
            write(evaluate.show(false, failure))
        end
    until not is_interrupted
    disconnect()
    is_started = false
    if not is_done then
        error(failure, 0)
    end
end

return terminal
