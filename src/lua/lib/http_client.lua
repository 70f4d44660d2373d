-- The module http.client. Each request has a connection of its own.

local native, import = ...
local errno = import('errno')
local host = import('host')

local FORM, JSON = 'application/x-www-form-urlencoded', 'application/json'
local PARAMS_IN_URL = {GET = true, HEAD = true, DELETE = true}
local HAS_BODY = {POST = true, PUT = true, PATCH = true}
-- To ignore one of these would send the request somewhere else, or in another way, than the script has asked.
local UNSUPPORTED = {'unix_socket', 'interface', 'chunked'}

local function codecs(direction)
    local all = {}
    for _, format in ipairs({'json', 'yaml', 'msgpack'}) do
        all['application/' .. format] = function(value) return (import(format)[direction](value)) end
    end
    return all
end

local function media_type(content_type)
    return content_type:match('^%s*([^;%s]*)'):lower()
end

local function percent(character)
    return ('%%%02X'):format(character:byte())
end

local function encode_params(params, is_form)
    local function escape(text)
        text = tostring(text):gsub(is_form and '[^%w*._ -]' or '[^%w._~-]', percent)
        return (text:gsub(' ', '+'))
    end
    local pieces = {}
    for name, values in pairs(params) do
        for _, value in ipairs(type(values) == 'table' and values or {values}) do
            table.insert(pieces, escape(name) .. '=' .. escape(value))
        end
    end
    return table.concat(pieces, '&')
end

-- Gives the script's headers by their names in lower case.
local function headers_of(given)
    local headers = {}
    for name, value in pairs(given or {}) do
        if type(name) ~= 'string' then
            error('opts.headers keys should be strings', 0)
        elseif type(value) ~= 'string' then
            error('opts.headers values should be strings', 0)
        end
        headers[name:lower()] = value
    end
    return headers
end

local function encode_body(client, body, headers)
    local kind = type(body)
    if body == nil then
        return nil
    elseif kind == 'string' or kind == 'number' or kind == 'boolean' then
        return tostring(body)
    elseif kind ~= 'table' and kind ~= 'cdata' and kind ~= 'userdata' then
        error('Unsupported body type: ' .. kind, 0)
    end
    headers['content-type'] = headers['content-type'] or JSON
    local content_type = headers['content-type']
    local encode = client.encoders[media_type(content_type)]
        or error(('Unable to encode body: encode function is not found (%s)'):format(content_type), 0)
    local is_encoded, encoded = pcall(encode, body, content_type)
    return is_encoded and encoded or error(('Unable to encode body: %s'):format(encoded), 0)
end

local function proxy_of(options, url)
    local name = (url:match('^%a+://([^/?#]*)') or ''):gsub('^.*@', ''):gsub(':%d+$', '')
    for exempt in (options.no_proxy or ''):gmatch('[^,%s]+') do
        exempt = exempt:gsub('^%.?', '.')
        if exempt == '.*' or ('.' .. name):sub(-#exempt) == exempt then
            return ''
        end
    end
    if options.proxy == nil or options.proxy == '' then
        return options.proxy
    end
    local scheme, place = options.proxy:match('^(%w+://)(.*)$')
    local login = options.proxy_user_pwd and options.proxy_user_pwd .. '@' or ''
    return (scheme or 'http://') .. login .. (place or options.proxy) .. (options.proxy_port and ':' .. options.proxy_port or '')
end

local function prepare(client, method, url, body, options)
    local headers = headers_of(options.headers)
    if options.params and PARAMS_IN_URL[method] then
        local query = encode_params(options.params)
        url = query == '' and url or url .. (url:find('?', 1, true) and '&' or '?') .. query
    elseif options.params then
        body = body == nil and encode_params(options.params, true) or error('use either body or http params', 0)
    end
    body = encode_body(client, body, headers) or HAS_BODY[method] and '' or nil
    headers['content-type'] = headers['content-type'] or body and FORM
    headers.connection = headers.connection or 'close'
    local lines = {}
    for name, value in pairs(headers) do
        table.insert(lines, {name, value})
    end
    local target = url:find('^%w+://') and url or 'http://' .. url
    return url, {
        method = method, url = target, headers = lines, body = body, timeout = options.timeout,
        follows_redirects = options.follow_location ~= false, proxy = proxy_of(options, target),
        tls = {
            verifies = options.verify_peer ~= false, ca_file = options.ca_file, ca_path = options.ca_path,
            cert_file = options.ssl_cert, key_file = options.ssl_key,
        },
    }
end

local function add_cookie(response, line)
    local name, value, rest = line:match('^%s*([^=;%s]+)%s*=([^;]*)(.*)$')
    if name then
        local attributes = {}
        for attribute in rest:gmatch(';%s*([^;]+)') do
            table.insert(attributes, attribute)
        end
        response.cookies = response.cookies or {}
        response.cookies[name] = {value, attributes}
    end
end

local function decode(response)
    if response.body == nil then
        error('Unable to decode body: body is empty', 2)
    end
    local content_type = response.headers['content-type'] or JSON
    local decoder = response.decoders[media_type(content_type)]
        or error(('Unable to decode body: decode function is not found (%s)'):format(content_type), 2)
    local is_decoded, value = pcall(decoder, response.body, content_type)
    if not is_decoded then
        error(('Unable to decode body: %s'):format(value), 2)
    end
    return value
end

local function response_of(client, url, outcome)
    local response = {url = url, status = outcome.status, reason = outcome.reason or outcome.status < 400 and 'Ok' or 'Unknown'}
    if outcome.headers then
        response.proto, response.headers, response.body = {1, outcome.minor_version}, {}, outcome.body ~= '' and outcome.body or nil
        for _, header in ipairs(outcome.headers) do
            local name, value = header[1], header[2]
            response.headers[name] = response.headers[name] and response.headers[name] .. ',' .. value or value
            if name == 'set-cookie' then
                add_cookie(response, value)
            end
        end
    end
    return setmetatable(response, {__index = {decode = decode, decoders = client.decoders}})
end

local Client = {}

function Client:request(method, url, body, options)
    if type(method) ~= 'string' or type(url) ~= 'string' or options ~= nil and type(options) ~= 'table' then
        error('request(method, url[, body, [options]])', 2)
    end
    options = options or {}
    for _, name in ipairs(UNSUPPORTED) do
        if options[name] then
            error(('http.client: lycosa does not support the option %s'):format(name), 2)
        end
    end
    local full_url, request = prepare(self, method:upper(), url, body, options)
    if not request.url:lower():find('^https?:') then
        host.system_error('curl: Unsupported protocol', errno.EINVAL):raise()
    end
    local counts = self._counts
    counts.total_requests, counts.active_requests = counts.total_requests + 1, counts.active_requests + 1
    local has_returned, outcome, _, problem = pcall(native.http_request, request)
    local is_answered = has_returned and outcome and outcome.headers
    local counter = not is_answered and 'failed_requests' or outcome.status == 200 and 'http_200_responses' or 'http_other_responses'
    counts[counter], counts.active_requests = counts[counter] + 1, counts.active_requests - 1
    if not has_returned then
        error(outcome, 0)
    elseif problem or outcome.problem then
        host.system_error('http.client: ' .. (problem or outcome.problem), errno.EINVAL):raise()
    end
    return response_of(self, full_url, outcome)
end

function Client:stat()
    local counts = {}
    for name, count in pairs(self._counts) do
        counts[name] = count
    end
    counts.sockets_added, counts.sockets_deleted = counts.total_requests, counts.total_requests - counts.active_requests
    return counts
end

for _, name in ipairs({'get', 'head', 'delete', 'options', 'trace', 'connect'}) do
    Client[name] = function(self, url, options) return self:request(name, url, nil, options) end
end
for _, name in ipairs({'post', 'put', 'patch'}) do
    Client[name] = function(self, url, body, options) return self:request(name, url, body, options) end
end

-- Its options size a pool of connections, which there is none of.
local function new()
    return setmetatable({
        encoders = codecs('encode'), decoders = codecs('decode'),
        _counts = {total_requests = 0, active_requests = 0, failed_requests = 0, http_200_responses = 0, http_other_responses = 0},
    }, {__index = Client})
end

-- The module is a client too, whose functions take no self.
local http = new()
http.new = new
local default = setmetatable({}, {__index = function(_, key) return Client[key] or http[key] end})
for name, method in pairs(Client) do
    http[name] = function(...) return method(default, ...) end
end

return http
