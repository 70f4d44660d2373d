-- The module uri. Besides URLs it takes Tarantool's addresses: a lone port, and the path of a Unix socket.

local _, import = ...
local errors = import('box/error')
local find, gsub, match, sub = string.find, string.gsub, string.match, string.sub

local INCORRECT = 'Incorrect URI: expected host:service or /unix.socket'
local INVALID_TABLE = 'Invalid URI table: expected {uri = string, params = table} or {string, params = table}'
local NAME = "%w%-._~!$&'()*+,;=%%"
local NOT_NAME, NOT_PATH, NOT_QUERY = '[^' .. NAME .. ']', '[^' .. NAME .. ':@/]', '[^' .. NAME .. ':@/?]'

local uri = {}

-- Mistakes in a URI are returned, not raised.
local function fail(message)
    error(errors.typed('IllegalParams', message))
end

local function returning_errors(usage, parse)
    return function(source)
        if source == nil then
            error(usage, 2)
        end
        local is_done, result = pcall(parse, source)
        if is_done then
            return result
        end
        return nil, errors.module.is(result) and result or error(result, 0)
    end
end

-- Gives what comes before the first `separator`, and what comes after it if it is there.
local function cut(text, separator)
    local position = find(text, separator, 1, true)
    if position then
        return sub(text, 1, position - 1), sub(text, position + 1)
    end
    return text, nil
end

local function checked(text, forbidden)
    return text and (find(text, forbidden) and fail(INCORRECT) or text)
end

local function parse_query(query)
    local params
    for pair in string.gmatch(query, '[^&]+') do
        local name, value = cut(pair, '=')
        if name ~= '' then
            params = params or {}
            params[name] = params[name] or {}
            params[name][#params[name] + 1] = value
        end
    end
    return params
end

local function parse_host(parts, text)
    local authority, path = match(text, '^([^/]*)(.*)$')
    local host, service = cut(authority, ':')
    local ipv6, after = match(authority, '^%[([%x:.]+)%](.*)$')
    if ipv6 then
        host, service = ipv6, after ~= '' and (match(after, '^:(.*)$') or fail(INCORRECT)) or nil
    elseif checked(host, NOT_NAME) == '' and not (parts.scheme and authority == '' and path ~= '') then
        fail(INCORRECT)
    end
    if service and not find(service, '^%d*$') and not find(service, '^%a+$') then
        fail(INCORRECT)
    end
    parts.host, parts.service, parts.path = host ~= '' and host or nil, service ~= '' and service or nil, path ~= '' and path or nil
    parts.ipv6, parts.ipv4 = ipv6, match(host, '^%d%d?%d?%.%d%d?%d?%.%d%d?%d?%.%d%d?%d?$')
    checked(path, NOT_PATH)
end

local function parse_text(text)
    if find(text, '^%d+$') then
        return {service = text}
    elseif find(gsub(gsub(text, '%%%x%x', ''), '%%u%x%x%x%x', ''), '%%') then
        fail(INCORRECT)
    end
    local parts = {}
    text, parts.fragment = cut(text, '#')
    text, parts.query = cut(text, '?')
    checked(parts.fragment, NOT_QUERY)
    parts.params = checked(parts.query, NOT_QUERY) and parse_query(parts.query)
    local scheme, rest = match(text, '^(%a[%w+.-]*)://(.*)$')
    parts.scheme, text = scheme, rest or text
    local user, address = match(text, '^([^@/]+)@(.*)$')
    if user then
        local login, password = cut(user, ':')
        parts.login, parts.password, text = checked(login, NOT_NAME), checked(password, NOT_NAME), address
    end
    local socket = match(text, '^unix/:(%.?/.*)$') or not scheme and match(text, '^%.?/[^/].*$')
    if socket then
        local file, path = cut(checked(socket, NOT_PATH), ':')
        parts.host, parts.service, parts.unix, parts.path = 'unix/', file, file, path ~= '' and path or nil
    else
        parse_host(parts, text)
    end
    return parts
end

local function is_scalar(value)
    return type(value) == 'string' or type(value) == 'number'
end

local function add_params(parts, params, replaces)
    if params ~= nil and type(params) ~= 'table' then
        fail('Incorrect type for URI parameters: should be a table')
    end
    for name, given in pairs(params ~= nil and params or {}) do
        if type(name) ~= 'string' then
            fail('Incorrect type for URI parameter name: should be a string')
        elseif type(given) ~= 'table' and not is_scalar(given) then
            fail('Incorrect type for URI parameter value: should be string, number or table')
        end
        local values = {}
        for position, value in ipairs(is_scalar(given) and {given} or given) do
            values[position] = is_scalar(value) and tostring(value)
                or fail('Incorrect type for URI parameter value: should be string or number')
        end
        parts.params = parts.params or {}
        parts.params[name] = not replaces and parts.params[name] or values
    end
end

local function parse_one(source)
    if is_scalar(source) then
        return parse_text(tostring(source))
    elseif type(source) ~= 'table' then
        fail('Incorrect type for URI: should be string, number or table')
    elseif #source + (source.uri ~= nil and 1 or 0) ~= 1 then
        fail(INVALID_TABLE)
    elseif source.default_params ~= nil then
        fail('Default URI parameters are not allowed for single URI')
    elseif source.password ~= nil and source.login == nil then
        fail('Invalid URI table: login required if password is set')
    end
    local text = source[1] or source.uri
    local parts = parse_text(is_scalar(text) and tostring(text) or fail('Incorrect type for URI in nested table: should be string, number'))
    add_params(parts, source.params, true)
    if source.login ~= nil then
        parts.login, parts.password = source.login, source.password
    end
    return parts
end

local function parse_many(source)
    local all = {}
    if is_scalar(source) then
        for text in string.gmatch(tostring(source), '[^,]+') do
            table.insert(all, parse_text(import('strings').strip(text)))
        end
    elseif type(source) ~= 'table' or source.uri ~= nil or #source == 1 and is_scalar(source[1]) then
        all[1] = parse_one(source)
    elseif source.params ~= nil then
        fail('URI parameters are not allowed for multiple URIs')
    else
        for position, one in ipairs(source) do
            all[position] = parse_one(one)
            add_params(all[position], source.default_params, false)
        end
    end
    return all
end

uri.parse = returning_errors('Usage: uri.parse(string|table)', parse_one)
uri.parse_many = returning_errors('Usage: uri.parse_many(string|table)', parse_many)

local function format_query(params)
    local names, pairs_of_query = {}, {}
    for name in pairs(params) do
        table.insert(names, name)
    end
    table.sort(names)
    for _, name in ipairs(names) do
        local values = is_scalar(params[name]) and {params[name]} or params[name]
        for position = 1, math.max(#values, 1) do
            table.insert(pairs_of_query, values[position] and name .. '=' .. values[position] or name)
        end
    end
    return table.concat(pairs_of_query, '&')
end

function uri.format(parts, shows_password)
    local text = parts.scheme and parts.scheme .. '://' or ''
    if parts.login then
        text = text .. parts.login .. (shows_password and parts.password and ':' .. parts.password or '') .. '@'
    end
    if parts.host then
        text = text .. (parts.ipv6 and '[' .. parts.host .. ']' or parts.host) .. (parts.service and ':' or '')
    end
    text = text .. (parts.service or '') .. (parts.path or '')
    if parts.params and next(parts.params) then
        text = text .. '?' .. format_query(parts.params)
    end
    return text .. (parts.fragment and '#' .. parts.fragment or '')
end

function uri.values(...)
    return {...}
end

-- Takes the content of a character class, and gives 1 for each byte that is in it.
function uri.unreserved(class)
    local set, pattern = {}, '[' .. class .. ']'
    for code = 0, 255 do
        set[code] = find(string.char(code), pattern) and 1 or 0
    end
    return set
end

for name, marks in pairs({
    RFC3986 = '._~-', PATH = "!$&'()*+,./:;=@_~-", PATH_PART = "!$&'()*+,.:;=@_~-", QUERY = "!$&'()*+,./;=?_~-",
    QUERY_PART = "!$'()*+,./;?_~-", FRAGMENT = "!$&'()*+,./;=?_~-", FORM_URLENCODED = '*._-',
}) do
    uri[name] = {unreserved = uri.unreserved('%w' .. marks), plus = name == 'FORM_URLENCODED'}
end

local function options_of(name, text, options)
    if type(text) ~= 'string' then
        error(('Usage: uri.%s(string, [opts])'):format(name), 3)
    elseif options ~= nil and type(options) ~= 'table' then
        error('opts must be a table', 3)
    end
    return options ~= nil and options or uri.RFC3986
end

function uri.escape(text, options)
    options = options_of('escape', text, options)
    local unreserved = options.unreserved or uri.RFC3986.unreserved
    return (gsub(text, '.', function(character)
        local code = string.byte(character)
        return options.plus and character == ' ' and '+' or unreserved[code] ~= 1 and string.format('%%%02X', code)
    end))
end

function uri.unescape(text, options)
    text = options_of('unescape', text, options).plus and gsub(text, '%+', ' ') or text
    return (gsub(text, '%%(%x%x)', function(digits) return string.char(tonumber(digits, 16)) end))
end

return uri
