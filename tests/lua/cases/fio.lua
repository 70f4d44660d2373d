local fio = require('fio')

local function put(path, text)
    local file = assert(fio.open(path, {'O_CREAT', 'O_WRONLY', 'O_TRUNC'}, tonumber('644', 8)))
    file:write(text)
    file:close()
end

local function get(path)
    return assert(fio.open(path)):read()
end

local function sorted(list)
    table.sort(list)
    return list
end

case('pathjoin', function()
    return fio.pathjoin('a', '/b/', '', 'c/'), fio.pathjoin('/'), fio.pathjoin('/', 'a'), fio.pathjoin('', 'a'), fio.pathjoin('a', 1)
end)

case('basename and dirname', function()
    return fio.basename('/a/b.x'), fio.basename('b.x', '.x'), fio.basename('/a/'), fio.dirname('a'), fio.dirname('/a'),
        fio.dirname('/a/b/'), fio.dirname('a//b'), fio.dirname('/'), fio.dirname('')
end)

case('abspath', function()
    return fio.abspath('/a/./b/../c//'), fio.abspath('/..'), fio.abspath('a') == fio.cwd() .. '/a'
end)

case('a file is written, sought and read', function()
    local file = fio.open('a', {'O_CREAT', 'O_RDWR'}, {'S_IRUSR', 'S_IWUSR'})
    return file:write('hello\0\255'), file:seek(1), file:read(2), file:seek(-2, 'SEEK_END'), file:read(), file:read(1), file:fsync(),
        file:fdatasync(), file:stat().size, file:stat().mode, file:close()
end)

case('pread, pwrite and truncate leave the position alone', function()
    local file = fio.open('b', {'O_CREAT', 'O_RDWR'}, tonumber('600', 8))
    return file:pwrite('abcdef', 2), file:pread(3, 1), file:truncate(4), file:read(), fio.truncate('b', 1), get('b')
end)

case('a large file is read whole', function()
    put('large', ('0123456789'):rep(100000))
    return #get('large'), #fio.open('large'):read(600000)
end)

case('a buffer of the FFI is filled and written', function()
    local ffi = require('ffi')
    local file, buffer = fio.open('c', {'O_CREAT', 'O_RDWR'}, tonumber('600', 8)), ffi.new('char[8]')
    file:write(ffi.cast('const char *', 'abcdef'), 4)
    return file:pread(ffi.cast('char *', buffer), 8, 1), ffi.string(buffer)
end)

case3('a closed file fails', function()
    put('d', '')
    local file = fio.open('d')
    return try(file.write, file, 'a'), file:close(), try(file.close, file), try(file.read, file, 1), file.fh
end)

case3('a missing file gives an error with its errno', function()
    local _, failure = fio.open('missing')
    return failure, failure.errno, try(fio.stat, 'missing'), try(fio.unlink, 'missing'), try(fio.listdir, 'missing'),
        try(fio.copyfile, 'missing', 'e'), try(fio.copytree, 'missing', 'e'), fio.chdir('missing')
end)

case('bad arguments are raised', function()
    return try(fio.open), try(fio.open, 'a', {'O_OTHER'}), try(fio.basename), try(fio.dirname), try(fio.listdir)
end)

case('links', function()
    put('target', 'x')
    return fio.symlink('target', 'soft'), fio.link('target', 'hard'), fio.readlink('soft'), fio.stat('soft').nlink,
        fio.lstat('soft'):is_link(), fio.rename('target', 'moved'), fio.path.exists('soft'), fio.path.lexists('soft'),
        fio.path.is_link('soft'), fio.path.is_file('hard'), fio.path.is_dir('hard')
end)

case('modes and times', function()
    put('f', '')
    local before, stat = fio.umask(tonumber('027', 8)), fio.stat('f')
    fio.mkdir('masked')
    return fio.umask(), fio.umask(before), fio.stat('masked').mode, fio.chmod('f', tonumber('400', 8)), fio.utime('f', 10, 20),
        fio.stat('f').mode, fio.stat('f').atime, fio.stat('f').mtime, fio.chown('f', stat.uid, stat.gid)
end)

case('trees are made, copied and removed', function()
    fio.mktree('tree/a/b')
    put('tree/a/file', 'x')
    return fio.mktree('tree/a'), (fio.mktree('tree/a/file/c')), (fio.rmdir('tree')), fio.copytree('tree', 'copy'),
        fio.copyfile('tree/a/file', 'copy'), sorted(fio.listdir('copy')), get('copy/a/file'), fio.rmtree('tree'), fio.path.exists('tree')
end)

case('glob', function()
    fio.mktree('g/sub')
    for _, name in ipairs({'b.x', 'a.x', 'c.y', '.h.x', 'sub/d.x'}) do
        put('g/' .. name, '')
    end
    return fio.glob('g/*.x'), fio.glob('./g/[ac].?'), fio.glob('g/*/*'), fio.glob('g/.h*'), fio.glob('g/*/'), fio.glob('g/none*'),
        fio.glob('g/c.y'), fio.glob('g/**.y'), #fio.glob(fio.cwd() .. '/g/*')
end)

case3('tempdir is private, and heeds TMPDIR', function()
    os.setenv('TMPDIR', fio.cwd())
    local path = fio.tempdir()
    return fio.dirname(path) == fio.cwd(), fio.stat(path).mode, fio.rmdir(path)
end)
