-- The functions of fio that work on the text of a path.

local native = ...

local names = {}

function names.cwd()
    return (native.current_directory())
end

function names.pathjoin(...)
    local parts = {}
    for position = 1, select('#', ...) do
        local part = select(position, ...)
        if part == nil then
            error(('fio.pathjoin(): undefined path part %d'):format(position), 2)
        elseif part ~= '' then
            table.insert(parts, tostring(part))
        end
    end
    local path = table.concat(parts, '/'):gsub('//+', '/'):gsub('(.)/$', '%1')
    return path == '' and '.' or path
end

function names.basename(path, suffix)
    if type(path) ~= 'string' then
        error('Usage: fio.basename(path[, suffix])', 2)
    end
    local name = path:match('^.*/(.*)$') or path
    suffix = suffix ~= nil and tostring(suffix) or ''
    return suffix ~= '' and name:sub(-#suffix) == suffix and name:sub(1, -#suffix - 1) or name
end

function names.dirname(path)
    if type(path) ~= 'string' then
        error('Usage: fio.dirname(path)', 2)
    end
    return path:match('^(.*[^/])/+[^/]+/*$') or path:match('^/') or '.'
end

-- It follows no links.
function names.abspath(path)
    if path == nil then
        error('Usage: fio.abspath(path)', 2)
    end
    path = tostring(path)
    local parts = {}
    for part in (path:find('^/') and path or names.cwd() .. '/' .. path):gmatch('[^/]+') do
        if part == '..' then
            table.remove(parts)
        elseif part ~= '.' then
            table.insert(parts, part)
        end
    end
    return '/' .. table.concat(parts, '/')
end

return names
