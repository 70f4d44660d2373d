-- The module digest.

local native, import = ...
local ffi = import('ffi')
local illegal = import('box/error').illegal

local MAX_KEY_LEN, DEFAULT_ITERATIONS = 128, 100000

local digest = {}

local function checked(text, usage)
    return type(text) == 'string' and text or illegal('Usage: ' .. usage)
end

for _, name in ipairs({'md4', 'md5', 'sha1', 'sha224', 'sha256', 'sha384', 'sha512'}) do
    local hash, hex_usage = native[name], ('digest.%s_hex(string)'):format(name)
    digest[name] = function(text)
        return hash(type(text) == 'string' and text or error(('Usage: digest.%s(string)'):format(name), 2))
    end
    digest[name .. '_hex'] = function(text)
        return native.to_hex(hash(checked(text, hex_usage)))
    end
end

function digest.base64_encode(bytes, options)
    if type(bytes) ~= 'string' or options ~= nil and type(options) ~= 'table' then
        illegal('Usage: digest.base64_encode(string[, table])')
    end
    options = options ~= nil and options or {}
    return native.to_base64(bytes, not options.nopad, not options.nowrap, options.urlsafe)
end

function digest.base64_decode(text)
    return native.from_base64(checked(text, 'digest.base64_decode(string)'))
end

local function uint32(number)
    return tonumber(ffi.cast('uint32_t', tonumber(number) or illegal('seed should be a number')))
end

local function uint64(number)
    return ffi.cast('uint64_t', tonumber(number) and type(number) ~= 'string' and number or illegal('seed should be a number'))
end

local function callable(members, call)
    return setmetatable(members, {__call = function(_, ...) return call(...) end})
end

local function crc_text(text, usage)
    return checked(type(text) == 'number' and tostring(text) or text, usage)
end

local Crc = {}
Crc.__index = Crc

function Crc:update(text)
    self.value = native.crc32(checked(text, 'crc32:update(string)'), self.value)
end

function Crc:result()
    return self.value
end

function Crc:clear()
    self.value = uint32(digest.crc32.crc_begin)
end

function Crc:copy()
    return setmetatable({value = self.value}, Crc)
end

digest.crc32 = callable({
    crc_begin = 0xffffffff,
    new = function() return setmetatable({value = uint32(digest.crc32.crc_begin)}, Crc) end,
}, function(text)
    return native.crc32(crc_text(text, 'digest.crc32(string)'), uint32(digest.crc32.crc_begin))
end)

function digest.crc32_update(crc, text)
    return native.crc32(crc_text(text, 'digest.crc32_update(string)'), uint32(crc))
end

-- Gives the constructor of a hash that keeps its input until the result is asked for.
local function incremental(name, hash)
    local Hash = {}
    Hash.__index = Hash
    function Hash:update(text)
        table.insert(self.parts, checked(text, name .. ':update(string)'))
    end
    function Hash:result()
        return hash(table.concat(self.parts), self.seed)
    end
    function Hash:clear(seed)
        self.parts, self.seed = {}, seed or self.default_seed
    end
    function Hash:copy()
        return setmetatable({parts = {table.concat(self.parts)}, seed = self.seed, default_seed = self.default_seed}, Hash)
    end
    return function(seed)
        return setmetatable({parts = {}, seed = seed, default_seed = seed}, Hash)
    end
end

local new_murmur = incremental('murhash', native.murmur)
digest.murmur = callable({
    default_seed = 13,
    new = function(options) return new_murmur(uint32(options and options.seed or digest.murmur.default_seed)) end,
}, function(text)
    return native.murmur(checked(text, 'digest.murhash(string)'), uint32(digest.murmur.default_seed))
end)

for name, seed_of in pairs({xxhash32 = uint32, xxhash64 = uint64}) do
    local hash, usage = native[name], ('digest.%s(string[, unsigned number])'):format(name)
    local new = incremental(name, hash)
    digest[name] = callable({new = function(seed) return new(seed_of(seed or 0)) end}, function(text, seed)
        return hash(checked(text, usage), seed_of(seed or 0))
    end)
end

function digest.guava(state, buckets)
    if type(state) == 'string' or not tonumber(state) then
        illegal('state should be a number')
    elseif type(buckets) == 'string' or not tonumber(buckets) then
        illegal('buckets should be a number')
    end
    return native.guava(ffi.cast('int64_t', state), bit.tobit(tonumber(buckets)))
end

function digest.pbkdf2(password, salt, iterations, len)
    if type(password) ~= 'string' or type(salt) ~= 'string' then
        illegal('Usage: digest.pbkdf2(pass, salt[,iters][,digest_len])')
    elseif iterations and type(iterations) ~= 'number' then
        illegal('iters must be a number')
    elseif len and type(len) ~= 'number' then
        illegal('digest_len must be a number')
    elseif len and len > MAX_KEY_LEN then
        illegal('too big digest size')
    end
    -- Tarantool reads both only up to a zero byte, and the keys that it has stored must still match.
    password, salt = string.match(password, '^%Z*'), string.match(salt, '^%Z*')
    return native.pbkdf2(password, salt, math.floor(iterations or DEFAULT_ITERATIONS), math.floor(len or MAX_KEY_LEN))
end

function digest.pbkdf2_hex(...)
    return native.to_hex(digest.pbkdf2(...))
end

function digest.urandom(len)
    return native.random_bytes(len ~= nil and len or illegal('Usage: digest.urandom(len)'))
end

return digest
