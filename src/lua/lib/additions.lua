local _, import = ...
local g = import('runtime').globals
function g.table.copy(t) local c = {} for k, v in pairs(t) do c[k] = v end return c end
function g.table.deepcopy(t) if type(t) ~= 'table' then return t end local c = {} for k, v in pairs(t) do c[k] = g.table.deepcopy(v) end return c end
