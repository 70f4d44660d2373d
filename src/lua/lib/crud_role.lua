-- The roles `roles.crud-router` and `roles.crud-storage`. Every router and every storage serves crud as it is.

local _, import = ...
local globals = import('runtime').globals

local function nothing() end

-- An application may use these without `require`.
local function apply()
    rawset(globals, 'crud', import('crud'))
    rawset(globals, 'vshard', import('vshard'))
end

return {validate = nothing, apply = apply, stop = nothing}
