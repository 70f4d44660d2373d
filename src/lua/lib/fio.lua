-- The module fio. All that may reach a disk yields.

local native, import = ...
local errno = import('errno')
local host = import('host')
local file = import('fio/file')
local done, value = file.done, file.value

local DEFAULT_FILE_MODE, DEFAULT_DIRECTORY_MODE = tonumber('666', 8), tonumber('777', 8)

local fio = {c = {flag = native.constants('open'), mode = native.constants('mode'), seek = file.seek}, path = {}}
for name, member in pairs(import('fio/names')) do
    fio[name] = member
end

local function check(path, usage)
    return type(path) == 'string' and path or error('Usage: fio.' .. usage, 3)
end

local function bits(given, kind, caller)
    local result, unknown = host.bits(given, fio.c[kind])
    return result or error(('fio.%s(): unknown %s: %s'):format(caller, kind, unknown), 3)
end

function fio.open(path, flags, mode)
    check(path, 'open(path[, flags[, mode]])')
    local handle, failure = value(native.file_open(path, bits(flags, 'flag', 'open'), bits(mode or DEFAULT_FILE_MODE, 'mode', 'open')))
    if not handle then
        return nil, failure
    end
    return file.new(handle)
end

function fio.stat(path) return file.stat(native.path_stat(check(path, 'stat(pathname)'))) end
function fio.lstat(path) return file.stat(native.path_lstat(check(path, 'lstat(pathname)'))) end
function fio.readlink(path) return value(native.path_readlink(check(path, 'readlink(pathname)'))) end
function fio.unlink(path) return done(native.path_unlink(check(path, 'unlink(pathname)'))) end
function fio.rmdir(path) return done(native.path_rmdir(check(path, 'rmdir(pathname)'))) end
function fio.glob(pattern) return value(native.path_glob(check(pattern, 'glob(pattern)'))) end
function fio.tempdir() return value(native.path_tempdir(import('os').getenv('TMPDIR') or '/tmp')) end
function fio.sync() return done(native.sync_disks()) end

for name, parameters in pairs({link = '(target, linkpath)', symlink = '(target, linkpath)', rename = '(oldpath, newpath)'}) do
    fio[name] = function(from, to)
        return done(native['path_' .. name](check(from, name .. parameters), check(to, name .. parameters)))
    end
end

function fio.mkdir(path, mode)
    return done(native.path_mkdir(check(path, 'mkdir(pathname[, mode])'), bits(mode or DEFAULT_DIRECTORY_MODE, 'mode', 'mkdir')))
end

function fio.truncate(path, length)
    return done(native.path_truncate(check(path, 'truncate(pathname[, newlen])'), tonumber(length) or 0))
end

function fio.chmod(path, mode)
    return done(native.path_chmod(check(mode and path, 'chmod(pathname, mode)'), bits(mode, 'mode', 'chmod')))
end

function fio.chown(path, user, group)
    return done(native.path_chown(check(user and group and path, 'chown(pathname, owner, group)'), user, group))
end

function fio.utime(path, accessed, modified)
    accessed = accessed or native.clock(0)
    return done(native.path_utime(check(path, 'utime(filepath[, atime[, mtime]])'), accessed, modified or accessed))
end

function fio.umask(mask)
    -- It can only be read by setting it. A file that another thread makes meanwhile is private rather than open.
    local before = native.swap_umask(tonumber(mask) or tonumber('077', 8))
    if not tonumber(mask) then
        native.swap_umask(before)
    end
    return before
end

function fio.chdir(path)
    local _, code = native.change_directory(check(path, 'chdir(path)'))
    errno(code)
    return not code
end

local function test(stat, kind)
    return function(path)
        local found = stat(path)
        return found ~= nil and (not kind or found[kind](found))
    end
end
fio.path.exists, fio.path.lexists = test(fio.stat), test(fio.lstat)
fio.path.is_file, fio.path.is_dir, fio.path.is_link = test(fio.stat, 'is_reg'), test(fio.stat, 'is_dir'), test(fio.lstat, 'is_link')

function fio.listdir(path)
    local names, failure = value(native.path_list(check(path, 'listdir(path)')))
    if not names then
        return nil, ("can't listdir %s: %s"):format(path, failure)
    end
    return names
end

function fio.mktree(path, mode)
    local directory = ''
    for part in fio.abspath(check(path, 'mktree(path[, mode])')):gmatch('/[^/]+') do
        directory = directory .. part
        if not fio.path.is_dir(directory) then
            local is_made, failure = fio.mkdir(directory, mode)
            -- Another fiber may have made it meanwhile.
            if not is_made and not fio.path.is_dir(directory) then
                return false, ('Error creating directory %s: %s'):format(directory, errno.strerror(failure.errno))
            end
        end
    end
    return true
end

function fio.rmtree(path)
    -- An empty path must not come to mean the current directory.
    path = check(path, 'rmtree(path)') ~= '' and fio.abspath(path) or path
    local names, problem = fio.listdir(path)
    if not names then
        return nil, problem
    end
    local is_removed, failure = done(native.path_rmtree(path))
    if not is_removed then
        return false, ('failed to remove %s: %s'):format(path, failure)
    end
    return true
end

function fio.copyfile(from, to)
    check(type(to) == 'string' and from, 'copyfile(from, to)')
    local is_copied, failure = done(native.path_copy(from, fio.path.is_dir(to) and fio.pathjoin(to, fio.basename(from)) or to))
    if not is_copied then
        return false, ('failed to copy %s to %s: %s'):format(from, to, failure)
    end
    return true
end

local function copy_entry(from, to)
    local stat, failure = fio.lstat(from)
    if not stat then
        return false, failure
    elseif stat:is_dir() then
        return fio.copytree(from, to)
    elseif stat:is_link() then
        local target, problem = fio.readlink(from)
        if not target then
            return false, problem
        end
        return fio.symlink(target, to)
    elseif stat:is_reg() then
        return fio.copyfile(from, to)
    end
    return true
end

function fio.copytree(from, to)
    check(type(to) == 'string' and from, 'copytree(from, to)')
    if not fio.path.is_dir(from) then
        return false, (fio.path.exists(from) and '%s is not a directory' or 'Directory %s does not exist'):format(from)
    end
    local names, problem = fio.listdir(from)
    local is_done = names ~= nil
    if is_done then
        is_done, problem = fio.mktree(to)
    end
    for _, name in ipairs(names or {}) do
        if is_done then
            is_done, problem = copy_entry(fio.pathjoin(from, name), fio.pathjoin(to, name))
        end
    end
    if not is_done then
        return false, problem
    end
    return true
end

return fio
