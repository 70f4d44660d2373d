-- The module log. Its lines go to the node's own log.

local native, import = ...
local errors = import('box/error')

local LEVELS = {fatal = 0, syserror = 1, error = 2, crit = 3, warn = 4, info = 5, verbose = 6, debug = 7}

local log = {}
local settings = {level = LEVELS.info, format = 'plain'}
-- A line above this level is not even formatted. A node that has started its script has its own filter.
local threshold = native.is_command and native.is_command() and LEVELS.info or LEVELS.debug

local function number_of(level)
    local number = LEVELS[level] or tonumber(level)
    if not number or number < 0 or number > 7 then
        errors.raise(errors.codes.CFG, 'log_level', 'it must be a number from 0 to 7, or the name of a level')
    end
    return math.floor(number)
end

local function text_of(message, ...)
    if type(message) == 'table' then
        local is_encoded, text = pcall(import('json').encode, message, {encode_use_tostring = true})
        return is_encoded and text or tostring(message)
    end
    return select('#', ...) > 0 and string.format(message, ...) or tostring(message)
end

local function add_methods(logger, module)
    for _, name in ipairs({'error', 'warn', 'info', 'verbose', 'debug'}) do
        local level = LEVELS[name]
        logger[name] = function(...)
            local own = module and settings.modules and settings.modules[module]
            if level <= (own and number_of(own) or threshold) then
                native.log(level, text_of(...), module)
            end
        end
    end
    return logger
end

-- Gives whether the log is this script's to change.
local function apply(wanted)
    if not native.configure_log then
        return false
    end
    local is_applied, _, problem = native.configure_log(setmetatable(wanted, import('runtime').map_mt))
    if is_applied == nil then
        errors.raise(errors.codes.CFG, 'log', ("can't open log file %s: %s"):format(wanted.file, problem))
    end
    return is_applied
end

local function configure(options)
    local file = options.log and tostring(options.log):gsub('^file:', '')
    if file and (file:find('^%s*|') or file:find('^pipe:') or file:find('^syslog:')) then
        log.warn('the log stays on standard error, since lycosa writes to no pipe and not to syslog')
        file = nil
    end
    if options.format ~= nil and options.format ~= 'plain' and options.format ~= 'json' then
        errors.raise(errors.codes.CFG, 'log_format', "expected 'plain' or 'json'")
    end
    local level = options.level ~= nil and number_of(options.level) or nil
    if apply({file = file ~= '' and file or nil, level = level, is_json = options.format and options.format == 'json'}) then
        threshold = level or threshold
    end
    for name, value in pairs(options) do
        settings[name] = value
    end
    import('box/cfg').values.log_level = settings.level
end

add_methods(log)
log.cfg = setmetatable(settings, {__call = function(_, options) configure(options or {}) end})
log._configure = configure
log.pid = function() return 0 end
log.logger_pid = log.pid

function log.new(name)
    return add_methods({name = name}, tostring(name))
end

function log.level(level)
    configure({level = level})
end

function log.log_format(format)
    configure({format = format})
end

function log.rotate()
    configure({log = settings.log})
end

return log
