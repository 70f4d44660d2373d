-- Running one statement of a console, and showing its results. A sandbox has this too.

local native, import = ...
local runtime = import('runtime')
local globals = runtime.globals

local HELP = {
    'Type Lua to run it; the results are shown as YAML.',
    '\\set output yaml|lua chooses how results are shown.',
    '\\set delimiter TEXT makes TEXT end a statement, which may then take several lines.',
    '\\set continuation on|off makes a backslash at the end of a line join the next one to it.',
    '\\quit ends the console.',
}

local evaluate = {default_output = 'yaml', ENDINGS = {yaml = '\n...\n', lua = ';'}}

-- Gives the session's settings. One that is a console has `delimiter` and `is_running` among them.
function evaluate.settings()
    local session = native.session_object()
    session.console = session.console or {}
    return session.console
end

function evaluate.output()
    return evaluate.settings().output or evaluate.default_output
end

local yaml

local function as_yaml(values)
    if values.n == 0 then
        return '---\n...\n'
    elseif not yaml then
        yaml = import('yaml').new()
        yaml.cfg({encode_use_tostring = true, encode_invalid_as_nil = true})
    end
    local list = {}
    for position = 1, values.n do
        list[position] = values[position] == nil and runtime.NULL or values[position]
    end
    return yaml.encode(list)
end

local function show(is_done, ...)
    local format = evaluate.output() == 'lua' and import('console/lua_output') or as_yaml
    local values = is_done and {n = select('#', ...), ...} or {n = 1, {error = (...) == nil and runtime.NULL or (...)}}
    local is_shown, text = pcall(format, values)
    return is_shown and text or format({n = 1, {error = 'console: the result cannot be shown: ' .. tostring(text)}})
end
evaluate.show = show

-- Gives what a console sends for box.session.push.
function evaluate.show_push(value)
    if evaluate.output() == 'lua' then
        return '-- Push\n' .. show(true, value)
    end
    return '%TAG !push! tag:tarantool.io/push,2018\n' .. import('yaml').encode(value)
end

function evaluate.set_delimiter(delimiter)
    local settings = evaluate.settings()
    if not settings.delimiter then
        error('console.delimiter(): need existing console', 0)
    elseif delimiter == nil then
        return settings.delimiter
    end
    settings.delimiter = type(delimiter) == 'string' and delimiter or error('invalid delimiter', 0)
end

function evaluate.check_output(format)
    if format == nil then
        error('Specify output format: lua or yaml.', 0)
    end
    format = format:gsub(',line$', '')
    return evaluate.ENDINGS[format] and format or error(('Unknown "\\set output" option: "%s"'):format(format), 0)
end

local SETTERS = {}

function SETTERS.output(format)
    evaluate.settings().output = evaluate.check_output(format)
end

function SETTERS.delimiter(delimiter)
    evaluate.set_delimiter(delimiter or '')
end

function SETTERS.continuation(switch)
    if switch ~= 'on' and switch ~= 'off' then
        error('Specify continuation: on or off.', 0)
    end
    evaluate.settings().is_continued = switch == 'on'
end

function SETTERS.language(language)
    if language == nil then
        return {language = 'lua'}
    elseif language:lower() ~= 'lua' then
        error(('Invalid language "%s", supported languages: lua.'):format(language), 0)
    end
end

-- A name may be cut down to its first letter.
local function is_short_for(word, name)
    return word == name or word == name:sub(1, 1) or word == 'lang' and name == 'language'
end

local function run_command(line)
    local words = line:gmatch('%S+')
    local command, parameter, value = words(), words(), words()
    if is_short_for(command, 'help') then
        return HELP
    elseif is_short_for(command, 'quit') then
        evaluate.settings().is_running = false
        return
    elseif not is_short_for(command, 'set') then
        error(('Invalid command \\%s. Type \\help for help.'):format(command or ''), 0)
    end
    for name, setter in pairs(SETTERS) do
        if is_short_for(parameter, name) then
            return setter(value) or true
        end
    end
    error(('Unknown parameter: %s'):format(parameter), 0)
end

-- The script's own loadstring takes no bytecode in a sandbox.
local loadstring = globals.loadstring

local function compile(statement)
    local chunk, problem = loadstring('return ' .. statement)
    if not chunk then
        chunk, problem = loadstring(statement)
    end
    return chunk and setfenv(chunk, globals), problem
end

-- Whether more lines could make a statement of it.
local function is_unfinished(statement)
    local _, problem = compile(statement)
    return problem ~= nil and problem:find("'<eof>'$") ~= nil and not statement:find('^%s*\\')
end

function evaluate.run(statement)
    if statement == nil then
        return nil
    end
    local command = statement:match('^%s*\\(.*)$') or statement:find('^%s*help%s*$') and rawget(globals, 'help') == nil and 'help'
    if command then
        return show(pcall(run_command, command))
    end
    local chunk, problem = compile(statement)
    if not chunk then
        return show(false, problem)
    end
    return show(pcall(chunk))
end

-- Gives the statement that `text` is, without its delimiter, or nothing if there is more to come.
function evaluate.whole_statement(text)
    local settings = evaluate.settings()
    local delimiter = settings.delimiter
    if settings.is_continued then
        text = text:gsub('\\\r?\n', '')
    end
    if settings.is_continued and text:sub(-1) == '\\' then
        return nil
    elseif delimiter == '' then
        -- A program on a socket counts on an answer to each line.
        return not (settings.is_terminal and is_unfinished(text)) and text or nil
    elseif text:sub(-#delimiter) == delimiter then
        return text:sub(1, -#delimiter - 1)
    end
    return text:find('^\\') and text or nil
end

return evaluate
