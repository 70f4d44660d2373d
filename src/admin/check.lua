-- Looks at what a running Tarantool's application uses. Gives the bytes of its data, and then each obstacle.

local missing, obstacles = ' ' .. ... .. ' ', {}
local MAX_FILE_SIZE = 4 * 2 ^ 20

local function note(...)
    table.insert(obstacles, string.format(...))
end

local function look_into(path)
    local file = io.open(path)
    local text = file and file:read(MAX_FILE_SIZE) or ''
    if file then
        file:close()
    end
    text = text:gsub('%-%-[^\n]*', '')
    for name in text:gmatch([=[require%s*%(?%s*['"]([%w_.]+)['"]]=]) do
        if missing:find(' ' .. name .. ' ', 1, true) then
            note("%s requires the module '%s', which lycosa lacks; use a module that is written in Lua", path, name)
        end
    end
    if text:find('box%.execute%f[^%w_]') or text:find('box%.prepare%f[^%w_]') then
        note('%s runs SQL; use the methods of spaces', path)
    end
end

local config = package.loaded.config
local has_file, app = pcall(function() return config:get('app.file') end)
for _, path in pairs({script = rawget(_G, 'arg') and arg[0], app = has_file and app or nil}) do
    look_into(path)
end
for name in pairs(package.loaded) do
    -- Sharding is built into lycosa.
    local path = type(name) == 'string' and not name:find('^vshard') and package.search(name)
    if path and path:find('%.so$') then
        note("the module '%s' is in C, and lycosa has no C API; use one that is written in Lua", name)
    elseif path then
        look_into(path)
    end
end

local statements = (box.stat().EXECUTE or {total = 0}).total
if statements > 0 then
    note('it has run SQL statements since its start, %d in all; use the methods of spaces', statements)
end

local size = 0
for id, space in pairs(box.space) do
    if type(id) == 'number' and space.index[0] and (space.engine == 'memtx' or space.engine == 'vinyl') then
        size = size + (space.engine == 'vinyl' and space.index[0]:stat().bytes or space:bsize())
    end
end
table.sort(obstacles)
return ('%d'):format(tonumber(size)), unpack(obstacles)
