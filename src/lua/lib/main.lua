-- Running the operator's script, and finding its modules.

local native, import = ...
local runtime = import('runtime')
local loader = import('loader')
local fiber = import('fiber')
local globals = runtime.globals

for _, modules in ipairs({loader.modules, loader.host_modules}) do
    for name, file in pairs(modules) do
        package.preload[name] = function() return import(file) end
    end
end
package.loaded.tarantool = loader.about
import('os')

package.path = package.path .. ';/usr/local/share/tarantool/?.lua;/usr/local/share/tarantool/?/init.lua'
    .. ';/usr/share/tarantool/?.lua;/usr/share/tarantool/?/init.lua;/usr/share/lua/5.1/?.lua;/usr/share/lua/5.1/?/init.lua'

local search_root, script_directory

function package.setsearchroot(path)
    local caller = debug.getinfo(2, 'S').source:match('^@(.*)/[^/]*$') or '.'
    local is_reset = type(path) == 'cdata' and path == nil
    search_root = not is_reset and native.absolute_path(path or caller) or nil
end

function package.searchroot()
    return search_root or native.absolute_path('.')
end

-- A rock may be in any directory from the root upwards.
local function patterns(suffixes, rocks)
    local root, found = package.searchroot(), {}
    local function add(directory)
        for _, suffix in ipairs(suffixes) do
            table.insert(found, directory .. '/?' .. suffix)
        end
    end
    add(root)
    while root do
        add(root .. rocks)
        root = root:match('^(.*)/')
    end
    if script_directory then
        add(script_directory)
        add(script_directory .. rocks)
    end
    return table.concat(found, ';')
end

local function lua_patterns()
    return patterns({'.lua', '/init.lua'}, '/.rocks/share/tarantool') .. ';' .. package.path
end

function package.search(name)
    return (package.searchpath(name, lua_patterns()))
end

local function load_lua(name)
    local path, tried = package.searchpath(name, lua_patterns())
    if not path then
        return tried
    end
    local chunk, problem = loadfile(path)
    return chunk or error(("error loading module '%s' from file '%s':\n\t%s"):format(name, path, problem), 0)
end

local function refuse_native(name)
    local path = package.searchpath(name, patterns({'.so'}, '/.rocks/lib/tarantool') .. ';' .. package.cpath)
    return path and ("\n\t%s is a C module, and lycosa has no C API; use a module that is written in Lua"):format(path)
end

local ABSENT = ' ' .. native.missing_modules() .. ' '

local function explain_absence(name)
    return ABSENT:find(' ' .. name .. ' ', 1, true) and ("\n\tlycosa lacks Tarantool's module '%s'; see docs/lua.md"):format(name)
end

-- The loaders' complaints are listed in this order.
package.loaders[2], package.loaders[3], package.loaders[4] = load_lua, refuse_native, nil
table.insert(package.loaders, 1, explain_absence)

function globals.os.exit(status)
    io.stdout:flush()
    native.exit(status == false and 1 or tonumber(status) or 0)
    native.park_for_ever()
end

local function compile(invocation)
    local script = invocation.script
    if invocation.source then
        return load((invocation.source:gsub('^#![^\n]*', '')), '@' .. script)
    end
    local chunk, problem = loadfile(script ~= '-' and script or nil)
    if problem and problem:find('^cannot open') then
        problem = "Can't open script " .. problem:sub(#'cannot open ' + 1)
    end
    return chunk, problem
end

runtime.hook('main', function(invocation)
    local main, script = fiber.self(), invocation.script
    main:name(script and script:match('[^/]*$') or 'main', {truncate = true})
    main._on_failure = function(failure, traceback)
        native.exit(1, tostring(failure) .. (traceback ~= '' and '\n' .. traceback or ''))
    end
    import('box/call').await(main)
    globals.arg = {[-1] = invocation.program, [0] = script, unpack(invocation.arguments)}
    if script and not invocation.source then
        script_directory = native.absolute_path(script:match('^(.*)/[^/]*$') or '.')
    end
    if invocation.follows_file then
        script_directory = script_directory or native.cluster_place()[2]:match('^(.*)/')
        import('config/code').start()
    end
    for _, step in ipairs(invocation.steps) do
        if step.require then
            rawset(globals, step.require, globals.require(step.require))
        else
            assert(load(step.execute, '=(command line)'))()
        end
    end
    if script then
        local chunk, problem = compile(invocation)
        if not chunk then
            return main._on_failure(problem, '')
        end
        chunk(unpack(invocation.arguments))
    end
    if invocation.is_interactive then
        import('console').start()
        globals.os.exit(0)
    end
end)
