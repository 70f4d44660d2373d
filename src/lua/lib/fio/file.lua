-- The open files of fio, and the forms in which all its functions answer.

local native, import = ...
local ffi = import('ffi')
local host = import('host')

local file = {seek = native.constants('seek')}

-- Each of these takes what a native has returned.
function file.value(result, code)
    if code then
        return nil, host.system_error('fio', code)
    end
    return result
end

function file.done(_, code)
    if code then
        return false, host.system_error('fio', code)
    end
    return true
end

local Stat = {}
local stat_mt = {__index = Stat}
local TYPE_MASK = 0xf000
for name, bits in pairs({fifo = 0x1000, chr = 0x2000, dir = 0x4000, blk = 0x6000, reg = 0x8000, link = 0xa000, sock = 0xc000}) do
    Stat['is_' .. name] = function(self) return bit.band(self.mode, TYPE_MASK) == bits end
end

function file.stat(result, code)
    return file.value(result and setmetatable(result, stat_mt), code)
end

local File = {}
local file_mt = {__index = File, __serialize = function(self) return {fh = self.fh} end}

function file.new(handle)
    return setmetatable({fh = handle[1], _handle = handle, _guard = host.guard(native.fd_close, handle)}, file_mt)
end

local function is_buffer(value)
    return type(value) == 'cdata' and ffi.istype('const char *', value) or ffi.istype('char[?]', value)
end

local function read_into(self, buffer, count, offset)
    local bytes, failure = file.value(native.file_read(self._handle, assert(tonumber(count), 'a buffer needs a size'), offset))
    if not bytes then
        return nil, failure
    end
    ffi.copy(buffer, bytes, #bytes)
    return #bytes
end

function File:read(first, count)
    if is_buffer(first) then
        return read_into(self, first, count)
    end
    return file.value(native.file_read(self._handle, tonumber(first)))
end

function File:pread(first, second, offset)
    if is_buffer(first) then
        return read_into(self, first, second, tonumber(offset) or 0)
    end
    return file.value(native.file_read(self._handle, tonumber(first), tonumber(second) or 0))
end

function File:write(data, count)
    return file.done(native.file_write(self._handle, is_buffer(data) and ffi.string(data, count) or tostring(data)))
end

function File:pwrite(data, second, offset)
    if is_buffer(data) then
        data, second = ffi.string(data, second), offset
    end
    return file.done(native.file_write(self._handle, tostring(data), tonumber(second) or 0))
end

function File:seek(offset, origin)
    if type(origin) == 'string' then
        origin = file.seek[origin] or error('fio.seek(): unknown whence: ' .. origin, 2)
    end
    return file.value(native.file_seek(self._handle, tonumber(offset) or 0, origin or file.seek.SEEK_SET))
end

function File:truncate(length) return file.done(native.file_truncate(self._handle, tonumber(length) or 0)) end
function File:fsync() return file.done(native.file_sync(self._handle, false)) end
function File:fdatasync() return file.done(native.file_sync(self._handle, true)) end
function File:stat() return file.stat(native.file_stat(self._handle)) end

function File:close()
    self.fh = -1
    return file.done(native.fd_close(self._handle))
end

return file
